import pytest
import torch

from framework.models.quantization import formats


@pytest.mark.parametrize("shape", [(5, 7), (48, 100), (3, 33, 64)])
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_tensor_in_slices_has_the_values_that_bitsandbytes_gives_it_whole(kind, shape, monkeypatch):
    from bitsandbytes import functional

    monkeypatch.setattr(formats, "_QUANTIZED_AT_ONCE", 300)
    monkeypatch.setattr(formats, "_DEQUANTIZED_AT_ONCE", 1024)
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    tensor[1] = 0
    if kind == "nf4":
        codes, state = functional.quantize_4bit(tensor, quant_type="nf4")
        entries = torch.cat([codes >> 4, codes & 15], 1).flatten().long()[: tensor.numel()]
        expected = state.code[entries] * state.absmax.repeat_interleave(64)[: tensor.numel()]
    else:
        codes, scales, _ = functional.int8_vectorwise_quant(tensor.half().flatten(0, -2))
        expected = functional.int8_vectorwise_dequant(codes, scales)
    packed = formats.quantize(tensor, kind, torch.device("cpu"))
    torch.testing.assert_close(packed.dequantized(torch.float32), expected.view(shape), rtol=1e-6, atol=0)
    torch.testing.assert_close(packed.dequantized(torch.bfloat16), expected.view(shape).bfloat16())
