"""A recorded benchmark resumes, and runs again once the code or its arguments have changed."""

from functools import partial

from benchmarks import common, records


def test_only_the_missing_and_the_outdated_runs_are_made(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["deep_sea.py"])
    monkeypatch.setattr(common, "Records", partial(records.Records, folder=tmp_path))

    def seeds_run(*words):
        made, arguments = [], common.parser("", ["only"]).parse_args(["--record", "--seeds", *words])
        common.report(arguments, lambda _, seed, **__: made.append(seed) or {"score": seed})
        return made

    assert seeds_run("1", "2") == [1, 2] and seeds_run("1", "2", "9") == [9]
    assert "only score IQM 4 (1 to 9)" in capsys.readouterr().out
    assert seeds_run("1", "--set", "layers=(2,3)") == [1] and seeds_run("1", "--set", "layers=(2,3)") == []
    monkeypatch.setattr(records, "code_digest", lambda _: "changed")
    assert seeds_run("2") == [2] and len(records.Records("deep_sea", tmp_path).rows()) == 4
