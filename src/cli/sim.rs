//! `grainery sim`: the fault simulation.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    thread,
};

use grainery_ordeal::{Seeds, Sweep};

use super::{Error, Outcome, Result};

#[derive(clap::Args)]
pub struct Sim {
    /// A..B for the seeds from A up to but not including B, or one seed as a failure prints it
    #[arg(long, default_value = "0..100")]
    seeds: Seeds,
    /// How many seeds to run at once [default: one for each core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Go on after a seed fails, without first shrinking its faults
    #[arg(long)]
    keep_going: bool,
    /// Print each seed's scenario and all that happens in it
    #[arg(long)]
    trace: bool,
}

impl Sim {
    pub(super) fn run(self) -> Result<Outcome> {
        let Self { seeds, threads, keep_going, trace } = self;
        let threads = threads.or(thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
        let replay = "grainery sim --trace --seeds".into();
        let sweep = Sweep { seeds, threads, keep_going, trace, replay };
        let summary = sweep.run(&mut io::stdout()).map_err(Error::Output)?;
        _ = write!(io::stderr(), "{summary}");
        summary.complaint().map_or(Ok(Outcome::Success), |why| Err(Error::Explained(why)))
    }
}
