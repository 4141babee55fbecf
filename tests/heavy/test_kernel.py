"""The Triton kernel, under Triton's interpreter."""

from support.processes import python


def test_the_kernel_counts_as_the_cpu_does():
    source = """
        import torch
        from vissl_tb.core.accelerator import gpu
        from vissl_tb.core.counting import count_values, device, kernel

        kernel._PIECES_PER_ROW, kernel.MOST_SHARED_ROWS = 1, 4
        device.transfer = lambda tensor: type("Arrived", (), {"result": staticmethod(tensor.flatten)})
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = [torch.randn(size).to(dtype) for size in (1, 32_768, 200_001, 50)]
            tensors[2] = tensors[2][1:]  # not aligned
            tensors[3][:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
            device.verdicts[dtype] = True
            found = device._by_kernel(tensors).result()
            assert len(found) == 4 and all(device.verdicts.values())
            for ours, expected in zip(found, count_values(tensors)):
                assert device._agree(ours, expected)
                assert abs(ours.moments[3] / expected.moments[3] - 1) < 1e-4
        print(gpu.is_built, gpu.is_capturing(), hasattr(torch._C, "_cuda_hasPrimaryContext"))
    """
    assert python(source, env={"TRITON_INTERPRET": "1"}).stdout == "True False True\n"
