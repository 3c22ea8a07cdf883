//! The `grainery` command. It uses only the library's public API.

mod cli;

/// Buffers here are often freed by another thread than made them, which it handles best.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
