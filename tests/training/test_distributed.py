from load.support import run_two_ranks


def test_dtensors_ddp_and_fsdp_on_two_ranks(tmp_path):
    run_two_ranks("training.two_ranks", tmp_path)
