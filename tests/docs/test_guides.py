from support.pages import code_blocks


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    names = {}
    monkeypatch.chdir(tmp_path)
    for example in code_blocks("docs/replay.md", "python"):
        exec(example, names)
    assert abs(names["obs"].std() - 1) < 0.1
    assert names["target"].shape == (256,)
