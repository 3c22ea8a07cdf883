//! The commands, and what their results mean to a shell.

mod error;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use self::error::{Error, Result};

/// Sorted, durable trees that replicate between sites.
#[derive(Parser)]
#[command(name = "grainery", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

/// How a command ended, if it could do its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Success,
    /// The answer is no: a key was not found, or a check found a difference.
    #[expect(dead_code)]
    Negative,
}

pub fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(Outcome::Success) => ExitCode::SUCCESS,
        Ok(Outcome::Negative) => ExitCode::from(1),
        // A reader such as `head` has all that it wanted.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(2)
        }
    }
}

impl Command {
    fn run(self) -> Result<Outcome> {
        match self {
            Self::Completions { shell } => completions(shell),
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "grainery", &mut script);
    io::stdout().write_all(&script).map_err(Error::Output)?;
    Ok(Outcome::Success)
}
