# Rules and repositories for the BUILD files of csrc and xla_ffi.
