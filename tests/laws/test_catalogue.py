import json

from pytest import approx

from rungwise.laws.catalogue import MEASURED_PATH, all_laws

UNVERIFIED = {"lr-by-size", "batch-by-size", "decay-by-size"}


def test_every_law_is_listed_with_its_source_and_conventions(cli):
    listed = {law["name"]: law for law in cli("laws", "--json").json["laws"]}
    assert all(law["formula"] and law["source"] and law["conventions"] for law in listed.values())
    assert {name for name in listed if listed[name]["evidence"] == "unverified"} == UNVERIFIED
    assert listed["step-law"]["fitted_range"] == "215M to 1.07B parameters, 4B to 100B tokens"
    assert "in-sample" in listed["step-law"]["measured"][0]
    assert json.loads(MEASURED_PATH.read_bytes()).keys() <= listed.keys()


def test_a_law_is_evaluated_by_name(cli):
    (law,) = cli("laws", "Step_Law", "--params", "1B", "--tokens", "100B", "--json").json["laws"]
    assert law["values"]["lr"] == approx(1.6325e-3, rel=1e-4)
    assert law["reach"] == "inside"


def test_one_law_that_refuses_does_not_hide_the_others(cli):
    shown = cli("laws", "--params", "70B", "--tokens", "15T")
    assert shown.status == 0
    assert "negative above" in shown.stdout
    assert all(name in shown.stdout for name in all_laws())
    assert cli("laws", "kaplan", "--params", "70B", "--tokens", "15T").status == 2


def test_an_unknown_name_lists_the_known_ones(cli):
    refused = cli("laws", "moore")
    assert refused.status == 2
    assert "step-law" in refused.stderr
