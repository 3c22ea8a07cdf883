//! The commands, and what their results mean to a shell.

mod client;
mod config;
mod demo;
mod error;
mod init;
mod input;
mod output;
mod records;
mod serve;
mod sim;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::error::{Attempt, Error, Result};

const AFTER_HELP: &str = "\
To see it work:        grainery demo
To run two sites:      grainery init sites --sites a,b

Exit status: 0 for success, 1 if a key is not found or the sites differ, 2 for an error.";

/// Sorted, durable trees that replicate between sites
#[derive(Parser)]
#[command(name = "grainery", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: client::Target,
}

#[derive(Subcommand)]
enum Command {
    /// Seed one site from another through a silo's crash, then check every key
    Demo(demo::Demo),
    /// Write working configurations, certificates and secrets for a set of sites
    Init(init::Init),
    /// Run a silo. SIGTERM stops it gracefully, and SIGHUP reloads its secrets
    Serve(serve::Serve),
    #[command(flatten)]
    Request(client::Request),
    /// Run replicated trees through seeded faults, and check every guarantee
    Sim(sim::Sim),
    /// Print a script that completes these commands in a shell
    ///
    /// For bash, add this to ~/.bashrc: source <(grainery completions bash)
    Completions { shell: clap_complete::Shell },
}

/// How a command ended, if it could do its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Success,
    /// The answer is no: a key was not found, or a check found a difference.
    Negative,
}

pub fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&grammar().get_matches()).unwrap_or_else(|error| error.exit());
    match cli.run() {
        Ok(Outcome::Success) => ExitCode::SUCCESS,
        Ok(Outcome::Negative) => ExitCode::from(1),
        // A reader such as `head` has all that it wanted, but the command did not finish.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::from(141)
        }
        Err(Error::Interrupted) => ExitCode::from(130),
        Err(error) => {
            output::note(format_args!("error: {error}"));
            ExitCode::from(2)
        }
    }
}

/// The options that name a server can go anywhere, but only its clients' help lists them.
fn grammar() -> clap::Command {
    let mut grammar = Cli::command();
    grammar.build();
    let hide = |arg: clap::Arg| if arg.is_global_set() { arg.hide(true) } else { arg };
    grammar.mut_subcommands(|command| match client::Request::has_subcommand(command.get_name()) {
        true => command,
        false => command.mut_args(hide),
    })
}

impl Cli {
    fn run(self) -> Result<Outcome> {
        match self.command {
            Command::Demo(demo) => block_on(demo.run()),
            Command::Init(init) => init.run(),
            Command::Serve(serve) => block_on(serve.run()),
            Command::Request(request) => block_on(request.run(self.target)),
            Command::Sim(sim) => sim.run(),
            Command::Completions { shell } => completions(shell),
        }
    }
}

/// The command has this thread to itself, so it may block on files while tasks run on others.
fn block_on(command: impl Future<Output = Result<Outcome>>) -> Result<Outcome> {
    tokio::runtime::Runtime::new().cannot("start threads")?.block_on(command)
}

/// Drops the work at Ctrl-C, so that its temporary files are removed.
async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(Error::Interrupted),
        result = work => result,
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "grainery", &mut script);
    io::stdout().write_all(&script).map_err(Error::Output)?;
    Ok(Outcome::Success)
}
