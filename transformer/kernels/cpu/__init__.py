"""Native kernels for x86 CPUs: the C++ in source/ is built at first use, and called through `jax.ffi`."""
