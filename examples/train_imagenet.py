"""An ordinary ImageNet-style training script, on generated images. It knows nothing of the emulator."""

import argparse
import time

import torch
from torch import nn
from torch.backends import cudnn
from torch.utils.data import DataLoader, Dataset

CLASSES = 1000


class GeneratedImages(Dataset):
    """Noise whose brightness gives its class away. `decode_ms` stands for reading and decoding a JPEG."""

    def __init__(self, length, size, decode_ms):
        self.length, self.size, self.decode_ms = length, size, decode_ms

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.decode_ms:
            time.sleep(self.decode_ms / 1e3)
        label = index % 10
        noise = torch.rand(3, self.size, self.size, generator=torch.Generator().manual_seed(index))
        return noise + label / 5 - 1, label


class Block(nn.Module):
    def __init__(self, channels_in, channels, stride):
        super().__init__()
        self.main = nn.Sequential(
            *normalized(channels_in, channels, 3, stride),
            nn.ReLU(inplace=True),
            *normalized(channels, channels, 3),
        )
        self.shortcut = nn.Sequential(*normalized(channels_in, channels, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return torch.relu(self.main(x) + self.shortcut(x))


def normalized(channels_in, channels, kernel, stride=1):
    return nn.Conv2d(channels_in, channels, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(channels)


def resnet18(width):
    layers = [*normalized(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stride in (1, 2, 2, 2):
        layers += [Block(width, width * stride, stride), Block(width * stride, width * stride, 1)]
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def correct(output, target, k):
    return output.topk(k, 1).indices.eq(target.view(-1, 1)).sum()


def train(loader, model, criterion, optimizer, scaler, device, amp):
    model.train()
    total = 0.0
    for images, target in loader:
        images, target = images.to(device, non_blocking=True), target.to(device, non_blocking=True)
        with torch.autocast(device.type, enabled=amp):
            loss = criterion(model(images), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total += loss.item() * images.size(0)
    return total / len(loader.dataset)


@torch.no_grad()
def validate(loader, model, device):
    model.eval()
    top1 = top5 = 0
    for images, target in loader:
        output, target = model(images.to(device, non_blocking=True)), target.to(device, non_blocking=True)
        top1 += correct(output, target, 1)
        top5 += correct(output, target, 5)
    return top1 / len(loader.dataset), top5 / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128, help="over all GPUs")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--size", type=int, default=64, help="of an image's side; ImageNet's is 224")
    parser.add_argument("--width", type=int, default=64, help="of the first layer; ResNet-18's is 64")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--decode-ms", type=float, default=0.0, help="per image")
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--checkpoint", help="where to save the model after each epoch")
    options = parser.parse_args()

    torch.manual_seed(0)
    cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = resnet18(options.width)
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    model.to(device)
    criterion = nn.CrossEntropyLoss().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30)
    scaler = torch.amp.GradScaler(device.type, enabled=options.amp)

    def loader(length, shuffle):
        images = GeneratedImages(length, options.size, options.decode_ms)
        return DataLoader(images, options.batch, shuffle, num_workers=options.workers, pin_memory=True)

    training, validation = loader(options.samples, True), loader(max(options.samples // 10, 1), False)
    for epoch in range(options.epochs):
        start = time.perf_counter()
        loss = train(training, model, criterion, optimizer, scaler, device, options.amp)
        top1, top5 = validate(validation, model, device)
        scheduler.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        print(
            f"epoch {epoch}: loss {loss:.4f}, top-1 {top1:.1%}, top-5 {top5:.1%}, {time.perf_counter() - start:.1f} s"
        )
        if options.checkpoint:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "top1": top1}
            torch.save(state, options.checkpoint)
    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name()}: peak {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
