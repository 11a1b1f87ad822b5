"""What the demo prints at its end."""

from pathlib import Path

from transformer.data.demo import demo_pairs
from transformer.loading import load

SHOWN = 8


def demo_report(folder: Path) -> str:
    sources, references = zip(*demo_pairs("test"), strict=True)
    outputs = load(folder).translate(sources, beam=1)
    right = sum(output == reference for output, reference in zip(outputs, references, strict=True))
    samples = "".join(f"{source}\n    {output}\n" for source, output in zip(sources[:SHOWN], outputs, strict=False))
    share = right / len(sources)
    return f"{samples}{right} of {len(sources)} unseen synthetic sentences are exactly right ({share:.1%})."
