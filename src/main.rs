//! The `ferrymq` binary.

/// Messages are allocated on a producer's thread and freed on a consumer's. mimalloc makes such
/// frees cheap.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    ferrymq::cli::main()
}
