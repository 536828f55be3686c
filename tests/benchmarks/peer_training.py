"""One trial written without histotune: stock, as in Ray Tune's tutorial, or with an expert's optimizations.

A recipe is a dictionary with the fields of `histotune.Recipe`. One thing differs from histotune: torchvision has no
reflect or nearest padding for the corners of a rotated tile, and padding beforehand would slow the peers down, so the
corners are filled with a typical tissue color.
"""

import functools
import math
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks.peer_network import Classifier, get_normalization, make_loss_function

MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_TOP_PAD_": str(2**26)}
"""The expert's environment variables, which stop glibc from returning freed memory to the system."""
FASTER_IN_FP32 = ("EfficientNet-B3", "MobileNetV2")
"""Measured on an AMD EPYC with avx512_bf16. The other seven, frozen as in the paper, are faster in bf16."""
FILL_COLOR = (180, 140, 180)


def is_bf16_faster(model, device):
    """Return whether `model` trains faster in bf16 than in fp32 on `device`."""
    if device == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    cpuinfo = Path("/proc/cpuinfo")
    return model not in FASTER_IN_FP32 and cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def read_tile(image_size, path):
    """Decode and resize one tile."""
    with Image.open(path) as image:
        return image.convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC)


read_cached_tile = functools.cache(read_tile)


def make_augmentations(flips, rotate, shift, shear, zoom, color, **unused):
    """Return the torchvision transforms for the fields of `histotune.Augment`."""
    transforms = [T.RandomHorizontalFlip(), *([T.RandomVerticalFlip()] if flips == "both" else [])]
    bilinear = T.InterpolationMode.BILINEAR
    transforms.append(T.RandomAffine(rotate, (shift, shift), (1 - zoom, 1 + zoom), shear, bilinear, FILL_COLOR))
    return [*transforms, T.ColorJitter(color, color, color)] if color else transforms


def make_loader(recipe, directory, is_training, expert, worker_count):
    """Return a `DataLoader` for the split in `directory`."""
    # Each DataLoader worker would cache its own copy of every tile.
    read = functools.partial(read_cached_tile if expert and not worker_count else read_tile, recipe["image_size"])
    augmentations = make_augmentations(**recipe["augment"]) if is_training else []
    transform = T.Compose([*augmentations, T.ToTensor(), T.Normalize(*get_normalization(recipe["model"]))])
    dataset = ImageFolder(directory, transform, loader=read)
    return DataLoader(
        dataset,
        recipe["batch_size"],
        shuffle=is_training,
        drop_last=is_training and len(dataset) % recipe["batch_size"] == 1,  # Batch norm cannot train on one tile.
        num_workers=worker_count,
        pin_memory=expert and torch.cuda.is_available(),
        persistent_workers=expert and worker_count > 0,
    )


def compute_scores(logits, labels):
    """Return the cross-entropy loss, the accuracy and the Matthews correlation coefficient."""
    predicted, actual = (F.one_hot(indices, logits.shape[1]).double() for indices in (logits.argmax(1), labels))
    accuracy = (predicted * actual).sum(1).mean()
    predicted, actual = predicted - predicted.mean(0), actual - actual.mean(0)
    mcc = (predicted * actual).sum() / (predicted.square().sum() * actual.square().sum()).sqrt()
    return {"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy.item(), "mcc": mcc.nan_to_num().item()}


def train(recipe, tile_directory, expert, worker_count=0, compiles=False):
    """Train `recipe`, and yield `(model, best_scores, is_best_epoch, is_last_epoch)` after each epoch."""
    torch.manual_seed(recipe["seed"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = expert
    train_loader, val_loader = (
        make_loader(recipe, Path(tile_directory, split), split == "train", expert, worker_count)
        for split in ("train", "val")
    )
    class_counts = torch.tensor(train_loader.dataset.targets).bincount()
    model = Classifier(recipe, len(class_counts), expert).to(device)
    compute_loss = make_loss_function(recipe, class_counts.to(device))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, recipe["lr"], fused=expert or None)
    patience_epochs = (recipe["halve_patience"] or math.inf) - 1  # torch waits one epoch longer than Keras.
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, "min", 0.5, patience_epochs, 1e-4, "abs", min_lr=1e-6
    )
    use_bf16 = expert and is_bf16_faster(recipe["model"], device)
    memory_format = torch.channels_last if expert else torch.preserve_format

    # Only full training batches are compiled, since each further shape or mode would take minutes more.
    is_compiled = compiles and recipe["model"] != "NASNetMobile"  # Keras layers do not compile.
    compiled_model = torch.compile(model, mode="reduce-overhead", dynamic=False) if is_compiled else model

    def forward(tiles):
        network = compiled_model if model.training and len(tiles) == recipe["batch_size"] else model
        with torch.autocast(device, torch.bfloat16 if use_bf16 else None, enabled=use_bf16):
            return network(tiles.to(device, non_blocking=expert).to(memory_format=memory_format)).float()

    def get_ranking_key(scores):
        return (scores["mcc"] if recipe["keep_best"] == "mcc" else 0, -scores["loss"])

    best_scores, val_losses, is_last = None, [], False
    while not is_last:
        model.train()
        for tiles, labels in train_loader:
            optimizer.zero_grad()
            compute_loss(forward(tiles), labels.to(device, non_blocking=expert)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            logits = torch.cat([forward(tiles) for tiles, _ in val_loader]).cpu()
        scores = compute_scores(logits, torch.tensor(val_loader.dataset.targets))
        if best_scores is None or get_ranking_key(scores) > get_ranking_key(best_scores):
            best_scores = scores
        val_losses.append(scores["loss"])
        scheduler.step(scores["loss"])
        stops_early = len(val_losses) - 1 - val_losses.index(min(val_losses)) == recipe["stop_patience"]
        is_last = stops_early or len(val_losses) == recipe["epochs"] or not math.isfinite(scores["loss"])
        yield model, best_scores, best_scores is scores, is_last
