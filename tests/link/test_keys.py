import argparse
import json
import shutil

import pytest
import yaml
from zmq.utils import z85

from spectre.cli import keygen as keygen_command
from spectre.link.keys import KeyFileError, generate, load_drafter_keys, load_target_keys


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keygen(*arguments):
    parser = argparse.ArgumentParser()
    keygen_command.add_arguments(parser)
    return keygen_command.run(parser.parse_args([str(argument) for argument in arguments]))


def test_each_folder_is_private_flat_and_holds_only_its_own_secret(tmp_path):
    root = tmp_path / "keys"
    assert set(generate(root, ["a", "b"])) == set(contents(root))
    for path in [root, *root.rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    drafter = load_drafter_keys(root / "drafter")
    targets = {name: load_target_keys(root / name) for name in "ab"}
    assert drafter.target_keys == {target.public_key for target in targets.values()}
    for owner, loaded in {"drafter": drafter, **targets}.items():
        holders = [
            path.parent for path, text in contents(root).items() if z85.encode(loaded.secret_key) in text
        ]
        assert holders == [root / owner]


def test_the_top_folder_serves_both_roles_on_one_machine(tmp_path):
    generate(tmp_path)
    assert load_drafter_keys(tmp_path) == load_drafter_keys(tmp_path / "drafter")
    assert load_target_keys(tmp_path) == load_target_keys(tmp_path / "target")


def test_keys_load_from_a_mounted_kubernetes_secret(tmp_path):
    generate(tmp_path)
    mount = tmp_path / "mount"
    shutil.copytree(tmp_path / "drafter", mount / "..data")
    for path in (mount / "..data").iterdir():
        (mount / path.name).symlink_to(f"..data/{path.name}")
    assert load_drafter_keys(mount) == load_drafter_keys(tmp_path)


def test_a_further_target_changes_no_existing_file(tmp_path):
    generate(tmp_path)
    before = contents(tmp_path)
    generate(tmp_path, ["second"])
    assert before.items() < contents(tmp_path).items()
    assert len(load_drafter_keys(tmp_path).target_keys) == 2
    assert load_target_keys(tmp_path / "second").drafter_key == load_target_keys(tmp_path).drafter_key


@pytest.mark.parametrize("names", [["new", "target"], [], ["a", "a"], ["drafter"], ["../up"], [""], ["a\n"]])
def test_a_taken_or_bad_name_writes_nothing(tmp_path, names):
    generate(tmp_path / "keys")
    before = contents(tmp_path)
    with pytest.raises(KeyFileError, match=r"^.*; .*$"):
        generate(tmp_path / "keys", names)
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_no_half_set(tmp_path):
    (tmp_path / "target").write_text("a file where a folder must go")
    with pytest.raises(KeyFileError, match="cannot write"):
        generate(tmp_path)
    assert list(contents(tmp_path)) == [tmp_path / "target"]


def test_missing_files_are_named(tmp_path):
    generate(tmp_path)
    with pytest.raises(KeyFileError, match=r"no drafter\.secret.*--spectre-keys"):
        load_drafter_keys(tmp_path / "target")
    with pytest.raises(KeyFileError, match=r"no target\.secret.*--spectre-keys"):
        load_target_keys(tmp_path / "absent")
    (tmp_path / "drafter/target.public").unlink()
    with pytest.raises(KeyFileError, match="allows no target"):
        load_drafter_keys(tmp_path)
    (tmp_path / "target/drafter.public").unlink()
    with pytest.raises(KeyFileError, match=r"cannot read .*drafter\.public"):
        load_target_keys(tmp_path)


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (lambda record: "", "copy it again"),
        (lambda record: record["key"], "copy it again"),
        (lambda record: json.dumps([record]), "copy it again"),
        (lambda record: json.dumps({**record, "key": record["key"][:35]}), "copy it again"),
        (lambda record: json.dumps({**record, "key": record["key"][:39] + "~"}), "copy it again"),
        (lambda record: json.dumps({**record, "kind": "public"}), "copy it again"),
        (lambda record: json.dumps({**record, "version": 2}), "upgrade"),
    ],
)
def test_a_damaged_file_gets_one_line_that_does_not_quote_it(tmp_path, damage, advice):
    generate(tmp_path)
    path = tmp_path / "target/target.secret"
    record = json.loads(path.read_text())
    path.write_text(damage(record))
    with pytest.raises(KeyFileError, match=f"^{path} .*{advice}.*$") as raised:
        load_target_keys(tmp_path)
    assert record["key"][:10] not in str(raised.value)


def test_reprs_hide_the_keys(tmp_path):
    generate(tmp_path)
    assert repr(load_drafter_keys(tmp_path)) == "DrafterKeys()"
    assert repr(load_target_keys(tmp_path)) == "TargetKeys()"


def test_keygen_says_where_folders_go_and_refuses_a_second_run(tmp_path, capsys):
    assert keygen(tmp_path, "--target", "a", "b") == 0
    printed = capsys.readouterr().out
    assert all(str(tmp_path / name) in printed for name in ("drafter", "a", "b"))
    records = [yaml.safe_load(text) for text in contents(tmp_path).values()]
    assert not any((record.get("key") or record["admin-api-key"]) in printed for record in records)
    assert len({record["admin-api-key"] for record in records if "key" not in record}) == 3
    assert keygen(tmp_path, "--target", "a") == 1
    assert "never overwritten" in capsys.readouterr().err
    assert keygen(tmp_path) == 0
    assert "Restart" in capsys.readouterr().out
