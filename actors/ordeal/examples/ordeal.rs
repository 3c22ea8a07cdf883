//! `grainery sim` without the rest of the command line, so that it builds quickly.
//!
//! Its arguments are the seeds, after any of `--keep-going`, `--trace` and `--one-thread`.

use std::{env, error::Error, io, num::NonZeroUsize, thread};

use grainery_ordeal::Sweep;

fn main() -> Result<(), Box<dyn Error>> {
    let has = |flag| env::args().any(|argument| argument == flag);
    let sweep = Sweep {
        seeds: env::args().skip(1).next_back().unwrap_or("0..100".into()).parse()?,
        threads: if has("--one-thread") {
            NonZeroUsize::MIN
        } else {
            thread::available_parallelism()?
        },
        keep_going: has("--keep-going"),
        trace: has("--trace"),
        replay: "cargo run --example ordeal -- --trace".into(),
    };
    let summary = sweep.run(&mut io::stdout())?;
    eprint!("{summary}");
    summary.complaint().map_or(Ok(()), |complaint| Err(complaint.into()))
}
