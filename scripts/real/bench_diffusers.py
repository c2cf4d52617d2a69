"""Each benchmark imports its own model, since the older commits lack the newer models."""

import pytest
import torch

from pytest_gpubench import GpuBench

pytestmark = pytest.mark.gpubench(precision="bf16-true")


@torch.no_grad()
def test_hunyuan_encoder(gpubench: GpuBench) -> None:
    from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoEncoder3D

    encoder = gpubench.prepare(HunyuanVideoEncoder3D(out_channels=16).eval())
    # One tile of the VAE's tiled encoding.
    video = torch.randn(1, 3, 17, 256, 256, device=gpubench.device)
    for _ in gpubench.steps():
        encoder(video)


@torch.no_grad()
def test_compiled_decoder(gpubench: GpuBench) -> None:
    from diffusers.models.autoencoders.vae import Decoder

    network = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    decoder = gpubench.prepare(network.eval(), compile=True)
    latents = torch.randn(1, 4, 128, 128, device=gpubench.device)
    for _ in gpubench.steps():
        decoder(latents)


@pytest.mark.gpubench(batch_size=2)
@torch.no_grad()
def test_ltx2_connector(gpubench: GpuBench) -> None:
    from diffusers.pipelines.ltx2.connectors import LTX2ConnectorTransformer1d

    connector = gpubench.prepare(LTX2ConnectorTransformer1d().eval())
    text = torch.randn(gpubench.batch_size, 1024, 3840, device=gpubench.device)
    mask = torch.zeros(gpubench.batch_size, 1, 1, 1024, device=gpubench.device)
    mask[..., :800] = -1e4
    for _ in gpubench.steps():
        connector(text, mask)
