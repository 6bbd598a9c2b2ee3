import contextlib
import re

import psutil
import pytest

from graft.cli import main
from graft.client.ctl import NOT_TAKEN
from tests.control.config_map import PYTHON, graft_in_the_pod, publish
from tests.engines import control
from tests.servers import server, wait_until

pytestmark = pytest.mark.emulated


def test_a_server_follows_the_file_through_faults_until_it_dies(
    models, tmp_path, capsys, monkeypatch
):
    path = tmp_path / "mount/control.yaml"
    publish(path, "live 3\n")
    flags = ["--drafter", models.dflash, "--trunc", "0", "--control", str(path)]
    with server(tmp_path, models.moe, *flags, is_fresh=True, python=PYTHON) as live:
        assert "EMULATED" in live.log.read_text()

        def verified_per_step():
            names = [f"vllm:spec_decode_num_{name}_total" for name in ("verified_tokens", "drafts")]
            before = [live.metric(name) for name in names]
            live.chat(max_tokens=4)
            verified, steps = (live.metric(n) - b for n, b in zip(names, before, strict=True))
            return verified / steps

        def graft(*words):
            capsys.readouterr()
            return main([*words]), " ".join("".join(capsys.readouterr()).split())

        ctl = ["ctl", "--control", str(path), "--url", live.url]
        monkeypatch.setattr("graft.client.ctl.DEFAULT_URL", live.url)
        assert verified_per_step() == 3
        publish(path, "live 1\n")
        wait_until(lambda: live.metric("graft:control_value", name="live") == 1)
        assert verified_per_step() == 1
        assert graft_in_the_pod(*ctl) == (0, f"{path}: live: 1\nIn effect: live: 1\n")
        code, report = graft_in_the_pod(*ctl, "off")
        assert code == 1 and f"{path.parent} is read-only. If it is a ConfigMap" in report
        assert "control live 1; the control file's folder" in graft("status", live.url)[1]

        path.parent.chmod(0o755)  # from here on it is an ordinary folder
        (tmp_path / "new").write_text("live one\n")
        (tmp_path / "new").replace(path)
        wait_until(lambda: live.metric("graft:control_refusals_total") == 1)
        assert (live.metric("graft:control_ok"), verified_per_step()) == (0, 1)
        served = live.fetch("/metrics")
        assert 'error="live must be a whole number from 0 to 255."' in served
        assert 'name="control",value="on"' in served and path.name not in served
        assert live.log.read_text().count("live must be a whole number") == 1

        control(path, "reset")
        assert (live.metric("graft:control_ok"), verified_per_step()) == (1, 4)

        control(path, "live 2")
        before = path.read_bytes()
        assert (graft(*ctl, "nodes 7")[0], path.read_bytes()) == (1, before)
        assert (live.metric("graft:control_ok"), verified_per_step()) == (1, 2)

        path.parent.rename(tmp_path / "moved")
        screen = graft("status", live.url)[1]
        assert "is gone for the server" in screen and "REFUSED" not in screen
        path.parent.mkdir()
        control(path, "reset")
        assert live.metric("graft:control_folder", state="writable") == 1

        (api,) = (
            child
            for child in psutil.Process().children()
            if re.search(rf"APIServer pid={child.pid}\b", live.log.read_text())
        )
        orphans = api.children(recursive=True)
        try:
            api.kill()
            wait_until(lambda: api.status() == psutil.STATUS_ZOMBIE)
            for words in ("reset", "live 3"):
                assert graft(*ctl[:3], "--wait", "1", words)[0] == NOT_TAKEN
            wait_until(lambda: "the API server is gone" in live.log.read_text())
            assert [each.name for each in path.parent.iterdir()] == ["control.yaml"]
        finally:
            for orphan in orphans:
                with contextlib.suppress(psutil.NoSuchProcess):
                    orphan.kill()
