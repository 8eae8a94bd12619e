import concurrent.futures
import dataclasses
import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import backend, compare, profile_of_device, python, randn
from spellings import layer_norm

from inductor_xpu_norm import tuning_file
from inductor_xpu_norm.cli import main
from inductor_xpu_norm.heuristics import PROFILES
from inductor_xpu_norm.lowering import decisions, identity, profiles
from inductor_xpu_norm.parsing import parse_seconds

VERSION_1 = Path(__file__).with_name("tuning-version-1.json")  # as users have it: never edit this
B580, A770 = PROFILES["arc-b580"], PROFILES["arc-a770"]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_XPU_NORM_TUNING", str(tmp_path / "tuning.json"))
    return Path(shutil.copy(VERSION_1, tmp_path / "tuning.json"))


def tuned(profile=B580, present=(B580,)):
    """The profile, and the warnings of asking for it twice."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = {tuning_file.tuned(profile, lambda: present) for _ in range(2)}
    return results.pop(), [str(each.message) for each in caught]


def test_a_version_1_file_opens_whole():
    (stored,), (profile, warned) = json.loads(VERSION_1.read_text())["cards"], tuned()
    assert stored["costs"].items() <= dataclasses.asdict(profile.costs).items() and not warned
    assert (profile.bandwidth_gbs, profile.left_to_stock) == (400, ("the backward of large wide rows",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_survives_an_editor_on_windows(file, encoding):
    wanted = tuned()
    file.write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert tuned() == wanted


def edited(**changes):
    content = json.loads(VERSION_1.read_text())
    return json.dumps(content | {"cards": [content["cards"][0] | changes]})


FAULTS = {
    "empty": ("", "damaged"),
    "cut": (VERSION_1.read_text()[:300], "damaged"),
    "nested": ("[" * 100_000, "damaged"),
    "huge": (VERSION_1.read_text().replace("{", "{" + " " * 2**20, 1), "damaged"),
    "someone_elses": ('{"name": "left-pad"}', "no tuning file"),
    "a_list": ("[1]", "no tuning file"),
    "newer": ('{"format_version": 2, "boards": 7}', "upgrade inductor-xpu-norm"),
    "version_0": ('{"format_version": 0, "cards": []}', "no format version 0"),
    "other_card": (edited(device="arc-a770"), "another card: 'arc-a770'"),
    "other_cores": (edited(cores=18), "with 18 cores"),
    "code_for_a_number": (edited(costs={"launch": "__import__('os')"}), "launch is no number"),
    "nan": (edited(costs={"op": float("nan")}), "op is no number"),
    "overflowing_exponent": (edited(costs={"overlap": 1e4}), "overlap is no number"),
    "no_bandwidth": (edited(bandwidth_gbs=0), "bandwidth_gbs is no number"),
    "unknown_cost": (edited(costs={"__class__": 1}), "unknown name"),
    "unknown_kind": (edited(left_to_stock=["''' + x"]), "unknown name"),
    "kinds_of_another_type": (edited(left_to_stock=[["rows"]]), "unknown name"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_gives_one_warning_and_the_built_in_profile(file, fault):
    text, cause = FAULTS[fault]
    file.write_text(text)
    profile, (warning,) = tuned()
    assert profile == B580 and cause in warning and str(file) in warning and "Fix:" in warning


def test_a_second_card_of_the_machine_is_no_fault():
    assert tuned(A770, (A770, B580)) == (A770, [])


def test_saving_keeps_other_cards_and_replaces_its_own():
    for bandwidth in (500, 510):
        tuning_file.save(tuning_file.Tuning.of(dataclasses.replace(A770, bandwidth_gbs=bandwidth), {}))
        assert tuned(A770)[0].bandwidth_gbs == bandwidth
    assert tuned()[0].bandwidth_gbs == 400 and len(tuning_file.read(tuning_file.path())) == 2


def test_a_newer_file_is_never_overwritten(file):
    file.write_text(FAULTS["newer"][0])
    for attempt in (tuning_file.check_replaceable, lambda: tuning_file.save(tuning_file.Tuning.of(B580, {}))):
        with pytest.raises(ValueError, match="format version 2"):
            attempt()
    assert file.read_text() == FAULTS["newer"][0]


def test_an_interrupted_write_leaves_the_old_file(file):
    with mock.patch.object(os, "fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        tuning_file.save(tuning_file.Tuning.of(A770, {}))
    assert file.read_bytes() == VERSION_1.read_bytes()


RANK = """
import dataclasses, sys, warnings
from inductor_xpu_norm import heuristics, tuning_file
warnings.simplefilter("error")
b580 = heuristics.PROFILES["arc-b580"]
for number in range(10):
    tuning_file.save(tuning_file.Tuning.of(dataclasses.replace(b580, name=f"card {sys.argv[1]} {number}"), {}))
    assert tuning_file.tuned(b580).is_tuned
"""


def test_ranks_that_start_together_see_whole_files_and_lose_no_write(file, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("rank") for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda rank: python(RANK, rank, cwd=folders[rank]), range(4)))
    assert len(tuning_file.read(file)) == 41


def test_the_default_place_is_the_users_data_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("INDUCTOR_XPU_NORM_TUNING")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert tuning_file.path() == tmp_path / "inductor-xpu-norm" / "tuning.json"


def test_plan_shows_the_tuning_until_it_is_reset(file, capsys):
    def printed(*arguments):
        assert main(list(arguments)) == 0
        return capsys.readouterr().out

    wide = ("plan", "--device", "B580", "--shape", "4096x16384")
    assert f"tuned by {file}" in printed(*wide) and "backward: left to stock" in printed(*wide)
    assert json.loads(printed(*wide, "--json"))["left_to_stock"] == ["backward"]
    assert "Removed" in printed("tune", "--reset") and "There is no" in printed("tune", "--reset")
    assert "tuned by" not in printed(*wide) and "left to stock" not in printed(*wide)


@pytest.fixture
def an_arc(monkeypatch):
    device = torch.device("xpu", 0)
    properties = mock.Mock(driver_version="1.6")
    properties.name = "Arc B580"
    monkeypatch.setattr(profiles, "gpus", lambda: [device])
    monkeypatch.setattr(profiles, "built_in", lambda _: B580)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: properties)
    return device


def test_a_change_of_the_file_changes_the_next_cache_key(file, an_arc):
    keys = [identity.of_device(an_arc)]
    file.write_text(edited(bandwidth_gbs=401.5))
    keys.append(identity.of_device(an_arc))
    tuning_file.remove()
    assert len({*keys, identity.of_device(an_arc)}) == 3


def test_doctor_shows_the_tuning_or_its_fault(file, an_arc, capsys):
    with mock.patch("inductor_xpu_norm.lowering.verify.selfcheck.verdict", return_value="passed"):
        main(["doctor"])
        assert f"tuning: {file}\n  left to stock: the backward of large wide rows" in capsys.readouterr().out
        file.write_text("{")
        assert main(["doctor"]) == 1 and f"PROBLEM: {file} is damaged" in capsys.readouterr().out


def test_a_kind_that_lost_goes_to_stock_with_that_reason():
    profile = dataclasses.replace(profile_of_device(), left_to_stock=("the backward of small rows",))
    with profiles.assuming(profile), decisions.recording() as made:
        compare(torch.compile(layer_norm, backend=backend()), layer_norm, [randn(40, 64), randn(64)])
    assert [each.direction for each in made if isinstance(each, decisions.Templated)] == ["forward"]
    (reason,) = {each.declined for each in made if isinstance(each, decisions.HandedBack)}
    assert reason == "`tune` found stock faster on this card for the backward of small rows"


@pytest.mark.parametrize("text", ["90", "90s", " 1.5m", "1.5 Min", "90 seconds", ".025h"])
def test_durations_as_people_type_them(text):
    assert parse_seconds(text) == 90
