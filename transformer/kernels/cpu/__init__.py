"""Native forms for x86 processors: C++ in source/, built at first use and called from inside XLA's programs."""
