from dataclasses import replace

import pytest

from cubek.ops.conv.fields import PASSES
from cubek.ops.conv.problem import ConvProblem as Conv
from cubek.workloads.work import Work

SHORT = "-n 2 -c 8 -H 20 -W 30 -k 12 -y 3 -x 5 -p 1 -q 2 -u 2 -v 3 -l 2 -j 1 -g 4"
LONG = (
    "--batchsize 2 --in_channels 8 --in_h 20 --in_w 30 --out_channels 12 --fil_h 3 --fil_w 5 "
    "--pad_h 1 --pad_w 2 --conv_stride_h 2 --conv_stride_w 3 --dilation_h 2 --dilation_w 1 "
    "--group_count 4 --spatial_dim 2 --in_d 1 --fil_d 1 --out_layout NCHW"
)
WINDOW = {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 4}
CONV = Conv((2, 8, 20, 30), (12, 2, 3, 5), "fp16", **WINDOW)
LOGGED = "MIOpen(HIP): Command [LogCmd{}Convolution] ./bin/MIOpenDriver convfp16 {}\n"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (f"convfp16 {SHORT} -F 1", CONV),
        (f"convbfp16 {LONG} --forw 1", replace(CONV, dtype="bf16")),
        (f"convfp16 {SHORT} -F 1 -b 1  # first", replace(CONV, epilogue="bias")),
        (
            f"convfp16 {SHORT} -F 4 --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
            replace(CONV, layout="channels_last", pass_="weight_grad"),
        ),
        ("conv -F 1", Conv((100, 3, 32, 32), (32, 3, 3, 3))),
        (
            "conv -n 1 -_ 3 -! 6 -@ 2 -# 2 -$ 1 -F 1",
            Conv((1, 3, 6, 32, 32), (32, 3, 2, 3, 3), stride=(2, 1, 1), padding=(1, 0, 0)),
        ),
        ("conv -n 1 -y 4 -z same -F 1", Conv((1, 3, 32, 32), (32, 3, 4, 3), padding="same")),
        (
            "conv -n 1 -c 6 -H 5 -W 5 -k 4 -u 2 -v 2 -p 1 -X 1 -m trans -F 1",
            Conv((1, 4, 9, 12), (6, 4, 3, 3), stride=2, padding=(1, 0), pass_="data_grad"),
        ),
    ],
)
def test_a_command(read_any, arguments, problem):
    assert read_any(f"./bin/MIOpenDriver {arguments}")[0] == [Work(problem)]


@pytest.mark.parametrize(
    ("flag", "defaults", "passes"),
    [
        ("-F 0", {"pass": "forward"}, PASSES),
        ("-F 2", {}, PASSES[1:2]),
        ("-F 6", {}, PASSES[1:]),
        ("", {}, PASSES),
        ("", {"pass": "wgrad"}, PASSES[2:]),
    ],
)
def test_forw_is_a_sum_of_passes(read_any, flag, defaults, passes):
    works, _ = read_any(f"convfp16 {SHORT} {flag}", **defaults)
    assert tuple(work.problem.pass_ for work in works) == passes


def test_a_live_log(read_any):
    works, reading = read_any(
        LOGGED.format("Find", f"{SHORT} -F 1")
        + LOGGED.format("", f"{SHORT} -F 1 -S 85") * 2
        + "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 -n 2 -c 12\n"
        + "epoch 1: conv layers warm\n"
        + LOGGED.format("Find", f"{SHORT} -F 2")
        + LOGGED.format("", SHORT[:20])
    )
    assert works == [Work(CONV, 2), Work(replace(CONV, pass_="data_grad"))]
    unsupported, cut_off = reading.remarks()
    assert unsupported.startswith("line 4 skipped: MIOpenDriver 'bnormfp16' is not tuned")
    assert cut_off.startswith("line 7 skipped: the command is cut off")


def test_a_log_gives_one_groups_outputs_for_a_transposed_convolution(read_any):
    [work], _ = read_any(LOGGED.format("", "-n 1 -c 8 -H 4 -W 4 -k 3 -g 2 -m trans -F 2"))
    assert work.problem == Conv((1, 6, 6, 6), (8, 3, 3, 3), "fp16", groups=2)
