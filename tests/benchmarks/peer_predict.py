"""An expert's prediction script, written without histotune: `peer_predict.py MODEL TILES OUT.csv BATCH_SIZE`.

It uses timm, a DataLoader with forked workers, channels-last, inference mode, and autocast where the hardware has the
instructions. It prints the seconds from the end of its imports to its last probability.
"""

import csv
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset


class TileFiles(Dataset):
    def __init__(self, paths, image_size):
        self.paths, self.image_size = paths, image_size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))


def load_network(description, weights):
    config, size = description["backbone"]["config"], description["preprocessing"]["image_size"]
    arguments = {"img_size": size} if config.get("fixed_input_size") else {}
    backbone = timm.create_model(description["backbone"]["network"], **arguments)
    backbone.reset_classifier(0)
    head = nn.ModuleDict({"classes": nn.Linear(*reversed(weights["head.classes.weight"].shape))})
    nn.ModuleDict({"backbone": backbone, "head": head}).load_state_dict(weights)
    return nn.Sequential(backbone, head["classes"]).eval()


def select_autocast_dtype():
    if torch.cuda.is_available():
        return torch.float16
    return torch.bfloat16 if re.search("avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text()) else None


@torch.inference_mode()
def predict_files(model_directory, paths, batch_size):
    description = json.loads((model_directory / "model.json").read_bytes())
    preprocessing, has_gpu, core_count = (
        description["preprocessing"],
        torch.cuda.is_available(),
        len(os.sched_getaffinity(0)),
    )
    loader = DataLoader(
        TileFiles(paths, preprocessing["image_size"]),
        batch_size,
        num_workers=max(1, min(16, core_count - 1) if has_gpu else core_count // 4),
        pin_memory=has_gpu,
        multiprocessing_context="fork",
    )
    device, dtype = torch.device("cuda" if has_gpu else "cpu"), select_autocast_dtype()
    network = load_network(description, load_file(model_directory / "model.safetensors"))
    network.to(device, memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(preprocessing[name], device=device).view(3, 1, 1) for name in ("mean", "std"))
    probabilities = []
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        for batch in loader:
            pixels = batch.to(device, non_blocking=True).permute(0, 3, 1, 2).float().sub_(mean).div_(std)
            probabilities.append(network(pixels).float().softmax(1))
    return description["classes"], torch.cat(probabilities).cpu().tolist()


def main():
    model_directory, tile_directory, output_path = map(Path, sys.argv[1:4])
    start_time, paths = time.perf_counter(), sorted(tile_directory.iterdir())
    classes, probabilities = predict_files(model_directory, paths, int(sys.argv[4]))
    print(time.perf_counter() - start_time)
    with output_path.open("w", newline="") as file:
        rows = ([path.name, *row] for path, row in zip(paths, probabilities, strict=True))
        csv.writer(file).writerows([["path", *(f"p_{name}" for name in classes)], *rows])


if __name__ == "__main__":
    main()
