"""What a call of a user's kernel is keyed by, how its configs are judged, and what is saved."""

import io
import os
import shutil
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cubek
from cubek.core.errors import InputError, Refusal
from cubek.kernels.discovery import find_device
from cubek.ops.user import decorator, replay, save, source
from cubek.ops.user.check import KernelTimer
from cubek.ops.user.checker import KernelChecker
from cubek.ops.user.problem import KernelProblem
from cubek.ops.user.replay import Replay
from cubek.ops.user.seal import require_own

pytestmark = [
    pytest.mark.torch,
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore:.*is not tuned for"),
]

Pair = namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def interpreted():
    decorator._namesakes.clear()
    cubek.use(cubek.Table(), device="interpreter")
    yield
    cubek.use(cubek.Table())


def blocks(*sizes, **knobs):
    return [triton.Config({"BLOCK": size} | knobs) for size in sizes]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def captured(call):
    with cubek.capture() as seen:
        call()
    return seen


def problems(seen):
    return [each for each in seen.calls if isinstance(each, KernelProblem)]


def replayed(folder, call):
    (problem,) = problems(seen := captured(call))
    place = seen.write(folder / "calls.toml")
    return Replay(find_device("interpreter").with_recordings([place]), problem)


def verdicts(folder, call):
    """For each config but the first: None if it passes, or else why not."""
    checker, found = KernelChecker(replay := replayed(folder, call)), []
    for each in replay.manifest.configs[1:]:
        try:
            found.append(checker.check(each.blueprint).fault)
        except Refusal as refusal:
            found.append(f"refused: {refusal}")
    return found


@triton.jit
def idle(x, n=8, FLAG: tl.constexpr = False, BLOCK: tl.constexpr = 1):
    pass


@triton.jit
def partial_sums(x, parts, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), SCALE * tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def two_outputs(x, y, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 1.0, at < n)
    tl.store(y + at, 1.0 * SCALE, at < n)


@triton.jit
def by_address(table, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in range(2):
        x = tl.load(table + index).to(tl.pointer_type(tl.float32))
        tl.store(x + at, SCALE * tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize(
    "passed",
    [
        lambda x: x,
        lambda x: (1, (x,)),
        lambda x: [x],
        lambda x: Pair(torch.ones(1), x),
        lambda x: TensorDescriptor.from_tensor(x, [16]),
        lambda x: triton.reinterpret(x, tl.int16 if x.itemsize == 2 else tl.int32),
    ],
)
@pytest.mark.parametrize("key", [["n"], ["x"]])
def test_a_dtype_is_in_the_key_however_its_tensor_is_passed(passed, key, monkeypatch):
    monkeypatch.setattr(decorator, "simulate", lambda *_: None)
    kernel = cubek.tunable(blocks(16, 32), key)(idle)

    def call():
        for dtype in (torch.float32, torch.float16):
            kernel[(1,)](passed(torch.ones(16, dtype=dtype)))
            kernel[(1,)](x=passed(torch.zeros(16, dtype=dtype)))

    assert list(captured(call).calls.values()) == [2, 2]


def test_a_key_holds_defaults_and_tells_equal_values_of_two_types_apart(monkeypatch):
    monkeypatch.setattr(decorator, "simulate", lambda *_: None)
    kernel, x = cubek.tunable(blocks(16, 32), ["n", "BLOCK"])(idle), torch.ones(1)
    seen = captured(lambda: [kernel[(1,)](x, *n) for n in ((), (8,), (1,), (True,), (1.0,))])
    assert str(next(iter(seen.calls))).endswith("idle n=8 x=float32")
    assert list(seen.calls.values()) == [2, 1, 1, 1]


@pytest.mark.parametrize("rule", [lambda a: a["n"] > 40, lambda a: a["n"] % a["BLOCK"] == 0])
def test_a_key_may_be_worked_out_by_a_heuristic_on_either_side(rule):
    tunable, heuristics = cubek.tunable(blocks(16, 32), ["FLAG"]), triton.heuristics({"FLAG": rule})
    kernel = tunable(heuristics(idle))
    assert len(captured(lambda: [kernel[(1,)](torch.ones(1), n) for n in (32, 48)]).calls) == 2
    kernel = triton.heuristics({"FLAG": lambda a: a["n"] > 40})(tunable(idle))
    assert len(captured(lambda: [kernel[(1,)](torch.ones(1), n) for n in (32, 48)]).calls) == 2


@pytest.mark.parametrize("option", ["key", "reset_to_zero", "restore_value", "tolerance"])
def test_a_name_that_is_no_argument_is_an_error(option):
    names = {"size": 0.1} if option == "tolerance" else ["size"]
    with pytest.raises(InputError, match=f"{option} names 'size', which is no argument"):
        cubek.tunable(blocks(16, 32), **{"key": [], option: names})(idle)


def test_a_lone_config_is_not_pruned():
    prune = {"early_config_prune": lambda *_, **__: blocks(64)}
    kernel = cubek.tunable(blocks(16), ["n"], prune)(idle)
    kernel[(1,)](torch.ones(1))
    assert kernel.best_config.kwargs == {"BLOCK": 16}


def test_each_wrapper_of_one_function_is_captured_apart():
    def call():
        for sizes in ((16, 32), (64, 128), (16, 32)):
            cubek.tunable(blocks(*sizes), ["n"])(idle)[(1,)](torch.ones(1))

    first, second, _ = sorted(captured(call).calls, key=lambda each: each.name)
    assert "#" not in first.name and second.name.startswith(f"{first.name}#")


def summing(**options):
    kernel = cubek.tunable([*blocks(16, 64), *blocks(32, SCALE=2)], ["n"], **options)(partial_sums)
    return lambda: kernel[grid](torch.rand(128), torch.zeros(8), 128)


@pytest.mark.parametrize("options", [{}, {"reset_to_zero": ["parts"]}])
def test_a_layout_that_follows_the_config_is_named_with_its_remedy(tmp_path, options):
    right, _ = verdicts(tmp_path, summing(**options))
    assert right.startswith("refused: the layout of parts follows the config")
    assert "compare=" in right


@pytest.mark.parametrize("reference", [None, lambda args: {"parts": args["x"].sum()}])
def test_compare_passes_right_partial_sums_and_fails_wrong_ones(tmp_path, reference):
    def compare(args):
        return {"parts": args["parts"][: args["n"] // args["BLOCK"]].sum()}

    right, wrong = verdicts(tmp_path, summing(compare=compare, reference=reference))
    assert right is None
    assert wrong.startswith("1 elements of parts")


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, False),
        ({"reference": lambda args: {"x": torch.ones(64)}}, False),
        ({"tolerance": {"x": 0.9}}, False),
        ({"tolerance": {"y": 0.9}}, True),
        ({"compare": lambda args: {"y": None}}, True),
    ],
)
def test_every_output_is_checked_unless_the_kernel_says_otherwise(tmp_path, options, passes):
    kernel = cubek.tunable([*blocks(16), *blocks(32, SCALE=2)], ["n"], **options)(two_outputs)
    (fault,) = verdicts(tmp_path, lambda: kernel[grid](torch.zeros(64), torch.zeros(64), 64))
    assert fault is None if passes else fault.startswith("64 elements of y")


def test_a_reinterpreted_tensor_is_compared_as_what_the_kernel_takes_it_for(tmp_path):
    kernel = cubek.tunable([*blocks(16), *blocks(32, SCALE=1.0001)], ["n"])(two_outputs)
    y = triton.reinterpret(torch.zeros(64, dtype=torch.int32), tl.float32)
    assert verdicts(tmp_path, lambda: kernel[grid](torch.zeros(64), y, 64)) == [None]


def test_a_table_of_addresses_points_at_private_copies(tmp_path):
    kernel = cubek.tunable([*blocks(16, 32), *blocks(64, SCALE=3)], ["n"])(by_address)
    group = [torch.ones(64), torch.ones(80)[16:]]
    table = torch.tensor([each.data_ptr() for each in group])
    right, wrong = verdicts(tmp_path, lambda: kernel[grid](table, 64))
    assert right is None
    assert wrong.startswith("64 elements of *table[0]")
    checker = KernelChecker(replay := replayed(tmp_path, lambda: kernel[grid](table, 64)))
    KernelTimer(replay, checker).sampler(checker.default)()
    assert all((each == 4).all() for each in group)


def test_addresses_that_cannot_be_followed_are_left_out_by_name(monkeypatch):
    monkeypatch.setattr(decorator, "simulate", lambda *_: None)
    kernel, x = cubek.tunable(blocks(16, 32), ["n"])(by_address), torch.ones(64)
    with pytest.warns(cubek.CubekWarning, match="table holds addresses of memory"):
        seen = captured(lambda: kernel[grid](torch.tensor([2**41, 2**42]), 64))
        bare = captured(lambda: kernel[grid](x.data_ptr(), 64))
    assert not seen.calls and not bare.calls
    assert "table holds a tensor's address" in next(iter(bare.skipped))


@pytest.fixture
def saved(tmp_path):
    before = os.umask(0)
    try:
        folder = (seen := captured(summing())).write(tmp_path / "calls.toml")
    finally:
        os.umask(before)
    return seen, folder


def test_saved_calls_are_private_whatever_the_umask(saved):
    for path in (saved[1], *saved[1].rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("name", ["code.pickle", "arguments.pickle", "call.json", "storage-0.bin"])
def test_a_capture_is_ones_own_wherever_it_moves_until_it_changes(saved, tmp_path, name):
    seen, folder = saved
    require_own([copy := shutil.copytree(folder, tmp_path / "moved")], seen.calls)
    with next(copy.glob(f"*/{name}")).open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match="--trust-code"):
        require_own([copy, folder], seen.calls)


def test_a_key_that_others_can_read_proves_nothing(saved, tmp_path):
    seen, folder = saved
    os.chmod(f"{os.environ['XDG_DATA_HOME']}/cubek/capture.key", 0o644)  # noqa: PTH101
    with pytest.raises(InputError, match="--trust-code"):
        require_own([folder], seen.calls)
    require_own([seen.write(tmp_path / "again.toml")], seen.calls)


def test_capture_replaces_only_its_own_calls(saved, tmp_path, monkeypatch):
    seen, folder = saved
    (folder / "notes.txt").write_text("mine")
    require_own([seen.write(tmp_path / "calls.toml")], seen.calls)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert before[folder / "notes.txt"] == b"mine"
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    with pytest.raises(InputError, match="is not your own capture"):
        captured(summing()).write(tmp_path / "calls.toml")
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_names_in_an_earlier_releases_captures_are_found():
    for name, now in (("saving\nCode", save.Code), ("source\n_defined", source._defined)):
        pickled = io.BytesIO(f"ccubek.kernels.user.{name}\n.".encode())
        assert replay._Unpickler(pickled).load() is now


def test_a_helper_that_is_passed_in_is_known_by_its_code():
    def made(doubles):
        @triton.jit
        def helper(x):
            return x + 1

        first = helper

        @triton.jit
        def helper(x):
            return x * 2

        return helper if doubles else first

    plus, again, times = (source.traits_of("ACT", made(each)) for each in (False, False, True))
    assert plus == again != times
