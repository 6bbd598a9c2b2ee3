import pytest

from tests.engines import control
from tests.servers import server, wait_until

pytestmark = pytest.mark.emulated


def test_a_server_follows_the_file_and_survives_a_bad_one(models, tmp_path):
    path = tmp_path / "new-folder/control.yaml"
    flags = ["--drafter", models.dflash, "--trunc", "0", "--control", str(path)]
    with server(tmp_path, models.moe, *flags) as live:

        def verified_per_step():
            names = [f"vllm:spec_decode_num_{name}_total" for name in ("verified_tokens", "drafts")]
            before = [live.metric(name) for name in names]
            live.chat(max_tokens=4)
            verified, steps = (live.metric(n) - b for n, b in zip(names, before, strict=True))
            return verified / steps

        path.write_text("live 1\n")
        wait_until(lambda: live.metric("graft:control_value", name="live") == 1)
        assert verified_per_step() == 1

        path.write_text("live one\n")
        wait_until(lambda: live.metric("graft:control_refusals_total") == 1)
        assert (live.metric("graft:control_ok"), verified_per_step()) == (0, 1)
        assert live.log.read_text().count("live must be a whole number") == 1

        control(path, "reset")
        assert (live.metric("graft:control_ok"), verified_per_step()) == (1, 4)
