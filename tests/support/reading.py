from transformer.formats.detect import read_column


def read_texts(*arguments, **keywords):
    return (text for (text,) in read_column(*arguments, **keywords).rows)
