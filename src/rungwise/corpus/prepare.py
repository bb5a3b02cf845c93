"""From a DataSpec to a Corpus, doing the work only once."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from rungwise.core.errors import InputError, require_train_extra
from rungwise.corpus.sources import TOKENS, find_files, kind_of
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tasks import Tasks, read_task
from rungwise.corpus.token_files import map_token_files
from rungwise.corpus.tokens import MANIFEST, TASKS, Corpus, Manifest

PREPARATION_VERSION = 1  # raise it when the same sources would give other ids


def prepare_corpus(spec: DataSpec, cache_dir: str | Path) -> Corpus:
    """Tokenize text or check token files, unless `cache_dir` has them from these very sources."""
    files, validation_files = find_files(spec.paths), find_files(spec.validation_paths)
    tokenizer_file = _tokenizer_file(spec)
    store = Path(cache_dir).absolute() / _sources_key(spec, files, validation_files, tokenizer_file)
    # Epochs and tasks change no id, so each choice gets a manifest of its own over the same files.
    directory = store / f"max-epochs-{spec.max_epochs}{_tasks_key(spec)}"
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(store / "lock"):
        if not (directory / MANIFEST).exists():
            # A manifest is written last and whole: without one, whatever is here is overwritten.
            if finished := next(store.glob(f"*/{MANIFEST}"), None):
                manifest = Manifest.load(finished)
            else:
                manifest = _build(spec, files, validation_files, tokenizer_file, store)
            if spec.tasks:
                _tokenize_tasks(spec, tokenizer_file or store / "tokenizer.json").save(
                    directory / TASKS
                )
            manifest.replace(max_epochs=spec.max_epochs).save(directory / MANIFEST)
    return Corpus.open(directory)


def _tasks_key(spec: DataSpec) -> str:
    for name, path in spec.tasks.items():
        if not Path(path).is_file():
            raise InputError(f"There is no file {path} for task {name}.")
    stamps = [(name, _stamp(Path(path))) for name, path in spec.tasks.items()]
    return f"-tasks-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}" if stamps else ""


def _tokenize_tasks(spec: DataSpec, tokenizer_file: Path) -> Tasks:
    if not tokenizer_file.exists():
        raise InputError("Tasks are text. With token files, give the tokenizer that made them.")
    require_train_extra("tokenizers")
    from rungwise.corpus.encoding import load_encoder

    encoder = load_encoder(tokenizer_file)
    return Tasks(questions={n: read_task(Path(path), encoder) for n, path in spec.tasks.items()})


def _tokenizer_file(spec: DataSpec) -> Path | None:
    if spec.tokenizer is None:
        return None
    path = Path(spec.tokenizer).expanduser().absolute()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(
            f"There is no tokenizer file {path}. Give a tokenizer.json on disk, or its folder: "
            "nothing is downloaded."
        )
    return path


def _sources_key(
    spec: DataSpec, files: Sequence[Path], validation_files: Sequence[Path], tokenizer: Path | None
) -> str:
    elsewhere = {"paths", "validation_paths", "tokenizer", "max_epochs", "tasks"}
    settings = spec.model_dump(exclude=elsewhere)
    companions = [file.with_suffix(".idx") for file in (*files, *validation_files)]
    if tokenizer:
        companions += [tokenizer, tokenizer.with_name("tokenizer_config.json")]
    stamps = [
        [_stamp(file) for file in group]
        for group in (files, validation_files, filter(Path.exists, companions))
    ]
    return hashlib.sha256(repr([PREPARATION_VERSION, settings, stamps]).encode()).hexdigest()[:16]


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def _build(
    spec: DataSpec,
    files: Sequence[Path],
    validation_files: Sequence[Path],
    tokenizer_file: Path | None,
    store: Path,
) -> Manifest:
    by_kind = {kind_of(file) in TOKENS: file for file in (*files, *validation_files)}
    if len(by_kind) == 2:
        raise InputError(
            f"{by_kind[True]} holds token ids and {by_kind[False]} holds text. Give only one kind."
        )
    if False in by_kind or tokenizer_file:
        require_train_extra("tokenizers")
    if False in by_kind:
        from rungwise.corpus.text import tokenize_text

        manifest = tokenize_text(spec, files, validation_files, tokenizer_file, store)
    else:
        vocab = spec.vocab
        if tokenizer_file and vocab is None:
            from rungwise.corpus.encoding import load_encoder

            vocab = load_encoder(tokenizer_file).vocab
        manifest = map_token_files(spec, files, validation_files, vocab)
    if spec.pad_id is not None and spec.pad_id >= manifest.vocab:
        raise InputError(
            f"pad_id is {spec.pad_id:,}, and the vocabulary is {manifest.vocab:,}. "
            "Give an id inside it, or leave pad_id out."
        )
    return manifest
