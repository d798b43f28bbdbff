import pytest

from cubek.core.errors import CubekWarning, InputError
from cubek.ops.matmul.problem import MatmulProblem as Matmul
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work

LINEAR = Matmul(8, 96, 64, "bf16", b_layout="col")
TUNABLE = "GemmTunableOp_BFloat16_TN,tn_96_8_64_ld_64_64_96"
BENCH = "hipblaslt-bench -m 96 -n 8 -k 64 --transA T --transB N -r bf16_r"
RESULT = "transA,transB,batch_count,m,n,k,lda,a_type,b_type,d_type,us\n  T,N,1,96,8,64,64,"
RESULT += "bf16_r,bf16_r,bf16_r,2.5\n"
RECORD = "M: 96, N: 8, K: 64, function: 'matmul', transA: T, transB: N, precision: bf16_r"
NEXT_LINE = ",\n  "
FP8 = "--a_type f8_r --b_type f8_r --d_type f16_r"


def skipped_lines(reading):
    return sorted(line for lines in reading.skipped.values() for line in lines)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (f"{TUNABLE},Default,inf", "8x96x64 bf16 b=col"),
        ("GemmTunableOp_Half_NT,nt_96_8_64", "8x96x64 fp16 a=col"),
        ("GemmTunableOp_tf32_NN,nn_96_8_64_ld_96_64_96", "8x96x64 fp32 tf32"),
        ("GemmTunableOp_float_NN,nn_96_8_64_ld_96_66_96", "8x96x64 fp32 align=8"),
        ("GemmTunableOp_float_NN,nn_96_1_64_ld_96_1_96", "1x96x64 fp32"),
        ("GemmAndBiasTunableOp_Half_TN,tn_96_8_64_ld_64_64_96", "8x96x64 fp16 b=col bias"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_96_8_64_B_3_ld_96_64_96", "8x96x64 fp16 batch=3"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,"
            "tn_96_8_64_ld_64_64_96_rw_1_bias_Half",
            "8x96x64 fp8 out=fp16 b=col scaling=row bias",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_float_TN,"
            "tn_96_8_64_ld_64_64_96_rw_0_bias_None",
            "8x96x64 fp8 out=fp32 b=col scaling=tensor",
        ),
        ("/opt/bin/hipblaslt-bench --sizem=96 -n 8 -k 64 --beta -1 > out", "8x96x64 fp16"),
        ("hipblaslt-bench -m 96 -n 8 -k 64 -r f32_r --compute_type xf32_r", "8x96x64 fp32 tf32"),
        (f"{BENCH} --bias_vector --activation_type swish", "8x96x64 bf16 b=col bias_silu"),
        (f"{BENCH} {FP8} --scaleA --scaleB", "8x96x64 fp8 out=fp16 b=col scaling=tensor"),
        (f"{BENCH} {FP8} --scaleA 2 --scaleB 2", "8x96x64 fp8 out=fp16 b=col scaling=row"),
        (f"{BENCH} --batch_count 3 --stride_a 0 --stride_b 0", "8x96x64 bf16 batch=3 b=col"),
        (f"{BENCH} --batch_count 3 --stride_a 0 --stride_b 512", "24x96x64 bf16 b=col"),
        ("./rocblas-bench -f gemm -r h --transposeB T -m 96 -n 8 -k 64", "8x96x64 fp16 a=col"),
    ],
)
def test_a_column_major_call_is_read_as_torchs(read_any, line, shown):
    [work], reading = read_any(line)
    assert (str(work.problem), reading.remarks()) == (shown, [])


@pytest.mark.parametrize(
    "text",
    [
        f"Validator,PT_VERSION,2.11.0\n{TUNABLE},Default,0.1\n\n{TUNABLE},Other,0.2\n",
        "\ufeff" + (TUNABLE.replace(",", ";") + ";Default;0,1\r\n;;;\r\n") * 2,
        f"step 1: m, n\r50%\r100%\n[rank0]: {BENCH}\n# {BENCH}\n{BENCH}\n".encode() + b"\xff\0",
        f"      2 {BENCH}\n",
        pytest.param("warming up\n" * 7000 + f"{BENCH}\n" * 2, id="far down"),
        f"{BENCH} {BENCH}",
        (BENCH.replace(" -k", " \\\r\n  -k") + "\r\n") * 2,
        f"{BENCH}\n[0]:{RESULT}" * 2,
        f"[0]:{RESULT}[1]:{RESULT}Winner:\n[0]:{RESULT}" * 2,
        "- { function: matmul, M: 96, N: 8, K: 64, transA: T, transB: N, use_e: false, "
        "a_type: bf16_r, b_type: bf16_r, d_type: bf16_r, bias_vector: false, call_count: 2 }",
        f"started\n[rank 0] - {{ {RECORD} }}\n- {{ {RECORD} }}  # 3 us, M: 7",
        f"- {{ {RECORD.replace(', ', NEXT_LINE)}, call_count: 2 }}",
        f"---\n- {RECORD.replace(', ', NEXT_LINE[1:])}  # one\n" * 2,
        f"- &first {{ {RECORD} }}\n- {{ <<: *first, alpha: 2 }}",
        f"Defaults:\n  call_count: 2\nTests:\n- {{ {RECORD} }}",
        f"Definitions:\n- &a {{ M: 96 }}\nTests:\n- {{ {RECORD}, beta: [0, 1], size: [*a] }}",
        "hipblaslt-bench - and MIOpenDriver shapes\nCU Num, M, N, K, Kernel Name\n"
        + "80, 8, 96, 64, bf16_tile\n" * 2,
        f"m,n,k,dtype,b_layout,calls,source\n8,96,64,bf16,col,2,{BENCH.replace('96', '7')}",
        f'# {BENCH}\n[[matmul]]\nshape = "8x96x64"\ndtype = "bf16"\nb_layout = "col"\ncalls = 2',
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.log"])
def test_two_calls_in_any_form_under_any_name(read_any, text, name):
    works, reading = read_any(text, name=name)
    assert (works, reading.remarks()) == ([Work(LINEAR, 2)], [])


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        (TUNABLE, "GemmTunableOp_double_TN,tn_1_2_3", "'double' are not tuned"),
        (TUNABLE, "GemmTunableOp_c10::complex<float>_TN,tn_1_2_3", "complex"),
        (TUNABLE, "SoftmaxTunableOp_Half,64", "'SoftmaxTunableOp' is not"),
        (TUNABLE, TUNABLE[:-6], "cut off"),
        (TUNABLE, "GemmTunableOp_Half_TN,tn_0_2_3", "too small"),
        (BENCH, f"{BENCH} --grouped_gemm", "grouped"),
        (BENCH, f"{BENCH} -m 4", "two values"),
        (BENCH, f"{BENCH} --a_type f8_r", "two dtypes"),
        (BENCH, f"{BENCH} --a_type f8_r --b_type f8_fnuz_r", "two dtypes"),
        (BENCH, f"{BENCH} --d_type f32_r", "bf16 into fp32"),
        (BENCH, f"{BENCH} {FP8} --scaleA 3", "block scales"),
        (BENCH, f"{BENCH} --activation_type clamp", "'clamp'"),
        (BENCH, f"{BENCH} $MORE", "may hold more flags"),
        (BENCH, "hipblaslt-bench --api_method c -m 1 -n 2 -k 3 --lda 1", "cut off"),
        (BENCH, "hipblaslt-bench -m 1 -n 2", "no value for k"),
        (BENCH, "./MIOpenDriver pool", "'pool' is not tuned"),
        (BENCH, "rocblas-bench -f trsm -m 4 -n 4", "'trsm' is not a matmul"),
    ],
)
def test_a_bad_line_is_reported_and_the_rest_is_read(read_any, good, bad, reason):
    works, reading = read_any("\n".join([good, bad, good, bad]))
    [remark] = reading.remarks()
    assert works == [Work(LINEAR, 2)]
    assert remark.startswith("line 2, line 4 skipped: ")
    assert reason in remark


@pytest.mark.parametrize(
    ("text", "defaults", "shown", "noted"),
    [
        ("gfx,cu_num,B,M,N,K\ngfx942,80,4,8,96,64", {}, "bf16 batch=4 b=col", ""),
        ("M,N,K,kernelId,kernelName\n8,96,64,1,bf16_x", {"dtype": "fp32"}, "fp32 b=col", ""),
        ("M,N,K,q_dtype_w\n8,96,64,torch.int8", {}, "int8 out=bf16 b=col scaling=row", ""),
        (
            "M,N,K,bias,dtype,outdtype,scaleAB\n8,96,64,True,torch.float8_e4m3fnuz,torch.half,True",
            {"dtype": "fp32"},
            "fp8_fnuz out=fp16 b=col scaling=tensor bias",
            "",
        ),
        *(
            (f"{names},M,N,K,splitK,us,kernelName\n{card},8,96,64,0,1,fp8_x", options, shown, "")
            for names, card, options, shown in [
                ("gfx,cu_num", "gfx942,64", {}, "fp8_fnuz out=bf16 b=col scaling=row"),
                ("gfx,cu_num", "gfx950,304", {}, "fp8 out=bf16 b=col scaling=row"),
                ("cu_num", "304.0", {}, "fp8_fnuz out=bf16 b=col scaling=row"),
                ("cu_num", "256", {"precision": "fast"}, "fp8 out=bf16 b=col fast scaling=row"),
                ("gfx", "gfx942", {"dtype": "fp8"}, "fp8 out=bf16 b=col scaling=row"),
            ]
        ),
        (
            "M,N,K,kernelId,kernelName\n8,96,64,1,a8w8_blockscale_x",
            {},
            "fp8 out=bf16 b=col scaling=block",
            "",
        ),
        ("M,N,K\n8,96,64", {}, "bf16 b=col", "because of its name"),
    ],
)
def test_aiter_columns(read_any, text, defaults, shown, noted):
    [work], reading = read_any(text, name="bf16_untuned_gemm.csv", **defaults)
    assert str(work.problem) == f"8x96x64 {shown}"
    assert [noted in remark for remark in reading.remarks()] == [True] * bool(noted)


@pytest.mark.parametrize(
    "text",
    [
        "op,m,n,k\nsoftmax,1,2,\ngemm,2,3,4",
        "M,N,K,dtype,scaleAB\n1,2,3,torch.float8_e5m2,True\n2,3,4,torch.half,False",
        "M,N,K,kernelId,kernelName\n1,2,3,0,a4w4_x\n2,3,4,0,bf16_x",
    ],
)
def test_an_unsupported_row_of_a_table_costs_only_itself(read_any, text):
    [work], reading = read_any(text)
    assert (work.problem.m, skipped_lines(reading)) == (2, [2])


@pytest.mark.parametrize(
    "text",
    [
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,tn_96_8_64_ld_64_64_96",
        f"{BENCH} --a_type f8_fnuz_r --b_type f8_fnuz_r --d_type bf16_r --scaleA 1 --scaleB 1",
    ],
)
@pytest.mark.parametrize("precision", ["ieee", "fast"])
def test_fnuz_is_a_dtype_of_its_own(read_any, text, precision):
    works, reading = read_any(text, precision=precision)
    fields = {"b_layout": "col", "scaling": "tensor", "precision": precision}
    assert works == [Work(Matmul(8, 96, 64, "fp8_fnuz", **fields))]
    assert not reading.remarks()


def test_a_file_with_nothing_to_tune_gives_its_reasons(read_any):
    with pytest.raises(InputError, match=r"lines 1 to 3 skipped: .*'double'"):
        read_any("GemmTunableOp_double_TN,tn_1_2_3\n" * 3)


def test_a_caller_that_takes_no_remarks_is_warned(tmp_path):
    (tmp_path / "log").write_text(f"{BENCH}\n{BENCH} --gradient\n" * 25)
    with pytest.warns(CubekWarning, match="line 2, line 4, .* line 40 and 5 more skipped"):
        assert read_source(str(tmp_path / "log")) == [Work(LINEAR, 25)]


def test_a_logs_limits_count_distinct_calls_and_bytes(read_any, monkeypatch):
    monkeypatch.setattr("cubek.workloads.reading.MAX_PROBLEMS", 3)
    assert read_any(f"{BENCH}\n" * 9)[0] == [Work(LINEAR, 9)]
    with pytest.raises(InputError, match="problems, the limit"):
        read_any("".join(f"{BENCH} --batch_count {batch}\n" for batch in range(1, 5)))
    monkeypatch.setattr("cubek.workloads.sources.MAX_CSV_MIB", 1)
    monkeypatch.setattr("cubek.workloads.sources.MAX_LOG_MIB", 2)
    mib = "." * 2**20
    assert read_any(f"{BENCH}\n{mib}\n{BENCH}")[0] == [Work(LINEAR, 2)]
    with pytest.raises(InputError, match=r"larger than 2 MiB.*uniq -c"):
        read_any(f"{BENCH}\n{mib}{mib}")


@pytest.mark.parametrize(
    ("name", "kernels", "dtypes"),
    [
        ("x.csv", ["triton", "a8w8_blockscale_x", "a8w8_tile", "", "bf16_out"], {"fp8"}),
        ("a8w8_blockscale_tuned_gemm.csv", ["triton", "a8w8_tile"], {"fp8"}),
        ("a8w8_tuned_gemm.csv", ["triton", "cktile"], {"int8"}),
        ("fp8_model.csv", ["triton", "bf16_tile"], {"bf16"}),
    ],
)
def test_an_aiter_file_has_one_format(read_any, name, kernels, dtypes):
    rows = (f"256,{m},96,64,{kernel}" for m, kernel in enumerate(kernels, start=1))
    works, _ = read_any("\n".join(["cu_num,M,N,K,kernelName", *rows]), name=name)
    assert (len(works), {work.problem.dtype for work in works}) == (len(kernels), dtypes)


@pytest.mark.parametrize("kernel", ["a8w8_mxscale_x", "a4w4_blockscale_x"])
def test_a_stated_dtype_does_not_hide_a_format_that_is_not_tuned(read_any, kernel):
    with pytest.raises(InputError, match="line 2 skipped: 4-bit, 6-bit, MX"):
        read_any(f"cu_num,M,N,K,q_dtype_w,kernelName\n256,8,96,64,torch.float8_e4m3fn,{kernel}")


def test_no_row_of_a_4_bit_file_passes_for_bf16(read_any):
    with pytest.raises(InputError, match=r"line 2, line 3 skipped: 4-bit"):
        read_any("cu_num,M,N,K,kernelName\n256,1,2,3,a4w4_x\n256,2,2,3,triton")


def test_a_result_counts_unless_a_command_has_its_sizes(read_any):
    works, _ = read_any(f"{BENCH.replace('96', '32')}\n{RESULT}")
    assert [work.problem.n for work in works] == [32, 96]


DOUBLING = "".join(f"- &a{i + 1} {{ <<: [*a{i}, *a{i}] }}\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"- &a0\n  function: matmul\n{DOUBLING}", "its aliases", id="doubling"),
        pytest.param("- function: matmul\n  M: " + "[" * 10**5, "nest", id="deep"),
        ("- &a\n  function: matmul\n  M: [*a]", "its aliases"),
        ("- function: matmul\n  M: [1\n  N: 2", "not valid YAML.*line 3"),
        ("- function: matmul\n" + "".join(f"  k{i}: [1, 2]\n" for i in range(20)), "the limit"),
        ("- function: matmul\n  M: !!python/name:os.system x\n  N: 1\n  K: 1", "m is 'x'"),
        ("[cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[rows=8]\n", "unknown.*log.*capture"),
        ("rocblas_gemm_ex,N,N,96,8,64,1,0x7f,f16_r\n", "unknown.*log.*capture"),
        ("step 1: m=4, n=5\nm, n\n", "capture"),
        ('{"step": 1}\n{"step": 2}\n', "unknown.*log.*capture"),
    ],
)
def test_hostile_yaml_and_unknown_logs_are_named(read_any, text, message):
    with pytest.raises(InputError, match=message):
        read_any(text)
