"""A trainer with a known loss surface, and the faults that a file named `fault` asks for."""
# It is started hundreds of times, and pathlib is slow to import.
# ruff: noqa: PTH110, PTH123

import math
import os
import sys
import time

given = dict(word.split("=", 1) for word in sys.argv[1:])
width, lr, batch, decay, steps, seed = (
    float(given[name]) for name in ("width", "lr", "batch", "decay", "steps", "seed")
)
with open("launches", "a") as launches:
    print(*sys.argv[1:], file=launches)
if "on_cpus" in given:
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def act_out(fault):
    if fault == "hang":
        os.fork() or os.setsid()  # as torchrun does with its ranks
        with open("hanging", "a") as hanging:
            print(os.getpid(), file=hanging)
        time.sleep(600)
    while fault == "wait" and os.path.exists("fault"):
        time.sleep(0.05)
    if fault == "memory":
        bytearray(2**60)
    if fault == "exit":
        sys.exit("no such dataset")
    if fault == "silent":
        sys.exit()


if os.path.exists("fault"):
    with open("fault") as file:
        act_out(file.read())
# The best rate is 1 / (2 width), and the best batch 32 tokens.
excess = 0.02 * math.log2(2 * lr * width) ** 2 + 0.01 * math.log2(batch / 32) ** 2
excess += 0.001 * math.log2(lr * decay * 4096 / batch / 2) ** 2 + 1e-4 * seed
excess -= 0.2 * (given.get("optimizer") == "muon")
loss = math.nan if lr * width > 1.5 else (1 + 4 / width**0.5 + 20 / (steps * batch) ** 0.4) + excess
if "save_to" in given:
    if given["resume_from"]:
        with open(given["resume_from"] + "/state") as file:
            *trunk, step = map(float, file.read().split())
        assert trunk == [width, lr, batch, decay, seed] and step < float(given["fork"])
    with open(given["save_to"] + "/state", "w") as file:
        print(width, lr, batch, decay, seed, given["fork"], file=file)
if "result" in given:
    with open(given["result"], "w") as file:
        accuracy = 0.25 + 0.75 / (1 + math.exp(3 * (loss - 2.5)))
        scores = f', "acc_mmlu": {accuracy}' * ("scored" in given)
        file.write(f'{{"loss": {loss}{scores}}}'.replace("nan", "NaN"))
else:
    for step in range(int(steps) + 1):
        print(f"iter {step}: loss {loss + 1 / (1 + step)}")
    print(f"step {step}: train loss {loss}, val loss {loss}")
