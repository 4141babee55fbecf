"""The Triton kernel, with no GPU to run it on."""

from support.processes import python


def test_the_kernel_counts_as_the_cpu_does():
    source = """
        import torch
        from vissl_tb.device.cuda import gpu
        from vissl_tb.device.histograms import count_values
        from vissl_tb.device import histogram_kernel
        from vissl_tb.device import histograms as device

        histogram_kernel._PIECES_PER_ROW, histogram_kernel.MOST_SHARED_ROWS = 1, 4
        device.start_transfer = lambda tensor: type("Arrived", (), {"result": staticmethod(tensor.flatten)})
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = [torch.randn(size).to(dtype) for size in (1, 32_768, 200_001, 50)]
            tensors[2] = tensors[2][1:]  # not aligned
            tensors[3][:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
            device.kernel_verified.add(dtype)
            found = device._by_kernel(tensors).result()
            assert len(found) == 4 and device.KERNEL.is_on
            for ours, expected in zip(found, count_values(tensors)):
                assert device.counts_agree(ours, expected)
                assert abs(ours.moments[3] / expected.moments[3] - 1) < 1e-4
        print(gpu.is_built, gpu.is_capturing(), hasattr(torch._C, "_cuda_hasPrimaryContext"))
    """
    assert python(source, env={"TRITON_INTERPRET": "1"}).stdout == "True False True\n"


def test_the_kernel_compiles_for_real_gpus(tmp_path):
    source = """
        import triton
        from triton.backends.compiler import GPUTarget
        from vissl_tb.device import histogram_kernel

        for kind in ("*fp32", "*bf16", "*fp16"):
            constants = {"BLOCK": histogram_kernel._BLOCK, "LOOPS": histogram_kernel._LOOPS}
            types = {"pieces": "*i64", "rows": "*i32", "moments": "*fp32", "like": kind}
            types.update(dict.fromkeys(constants, "constexpr"))
            for target in (GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32)):
                source = triton.compiler.ASTSource(histogram_kernel._count, types, constants)
                compiled = triton.compile(source, target)
                print(bool(compiled.asm["cubin"]))
    """
    assert python(source, env={"TRITON_CACHE_DIR": str(tmp_path)}).stdout == "True\n" * 6
