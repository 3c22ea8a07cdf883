//! Many seeds, spread over threads and reported in order.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Write},
    num::NonZeroUsize,
    ops::Range,
    str::FromStr,
    sync::mpsc,
    thread,
};

use grainery_sim::Seed;
use parking_lot::Mutex;

use crate::{Coverage, Trial};

/// A sweep of this many seeds fails if it misses a rare path.
const LARGE_SWEEP: u64 = 5_000;

/// The seeds to run. As text it is `A..B`, which leaves out B, or one seed such as `17`. A shrunk
/// seed such as `17:3,9` keeps only those faults.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seeds {
    numbers: Range<u64>,
    faults: Option<Vec<usize>>,
}

/// Text that is not [`Seeds`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} names no seeds; write a range such as 0..100, which leaves out 100, or one seed such as 17"
)]
pub struct BadSeeds(String);

impl FromStr for Seeds {
    type Err = BadSeeds;

    fn from_str(text: &str) -> Result<Self, BadSeeds> {
        let parse = || match text.split_once("..") {
            Some((from, to)) => Some((from.trim().parse().ok()?..to.trim().parse().ok()?).into()),
            None => {
                let Seed { number, faults } = text.parse().ok()?;
                Some(Self { numbers: number..number.checked_add(1)?, faults })
            }
        };
        parse().filter(|seeds| !seeds.numbers.is_empty()).ok_or_else(|| BadSeeds(text.into()))
    }
}

impl From<Range<u64>> for Seeds {
    fn from(numbers: Range<u64>) -> Self {
        Self { numbers, faults: None }
    }
}

/// How to run a range of seeds.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// Which.
    pub seeds: Seeds,
    /// How many run at once.
    pub threads: NonZeroUsize,
    /// Whether to go on after a failure. Failures are then not shrunk.
    pub keep_going: bool,
    /// Whether to print each seed's [`story`](Trial::story) before its line.
    pub trace: bool,
    /// The command that replays a seed, when the seed is put after it.
    pub replay: String,
}

/// What came of a [`Sweep`].
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// How many seeds passed.
    pub passed: u64,
    /// The seeds that failed.
    pub failed: Vec<u64>,
    /// How many seeds reached each rare path.
    pub coverage: Coverage,
}

impl Summary {
    /// Why the sweep counts as failed, if it does.
    pub fn complaint(&self) -> Option<String> {
        let missed = self.coverage.missed();
        match self.failed[..] {
            [] if self.passed < LARGE_SWEEP || missed.is_empty() => None,
            [] => Some(format!("no seed reached these paths: {}", missed.join("; "))),
            [seed] => Some(format!("seed {seed} failed")),
            [first, ..] => {
                Some(format!("{} seeds failed, the first being {first}", self.failed.len()))
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n   seeds  in which\n{}", self.coverage)?;
        writeln!(f, "\n{} passed, {} failed", self.passed, self.failed.len())
    }
}

struct Report {
    text: String,
    failed: bool,
    coverage: Coverage,
}

impl Sweep {
    /// Writes a line for each seed, with the hash of its trace. A failure adds what went wrong and
    /// how to replay it. The output is the same however many threads there are.
    pub fn run(&self, out: &mut impl Write) -> io::Result<Summary> {
        let untried = Mutex::new(self.seeds.numbers.clone());
        let (finished, reports) = mpsc::sync_channel(self.threads.get());
        thread::scope(|scope| {
            for _ in 0..self.threads.get() {
                let (untried, finished) = (&untried, finished.clone());
                let next = move || untried.lock().next();
                scope.spawn(move || {
                    std::iter::from_fn(next)
                        .try_for_each(|seed| finished.send((seed, self.report(seed))).ok())
                });
            }
            drop(finished);
            self.collate(reports, out)
        })
    }

    fn collate(
        &self,
        reports: mpsc::Receiver<(u64, Report)>,
        out: &mut impl Write,
    ) -> io::Result<Summary> {
        let (mut summary, mut early, mut next) =
            (Summary::default(), BTreeMap::new(), self.seeds.numbers.start);
        for (seed, report) in reports {
            early.insert(seed, report);
            while let Some(Report { text, failed, coverage }) = early.remove(&next) {
                out.write_all(text.as_bytes())?;
                summary.coverage += &coverage;
                if failed {
                    summary.failed.push(next);
                    if !self.keep_going {
                        return Ok(summary);
                    }
                }
                summary.passed += u64::from(!failed);
                next += 1;
            }
        }
        Ok(summary)
    }

    fn report(&self, number: u64) -> Report {
        let trial = Trial::run(Seed { number, faults: self.seeds.faults.clone() });
        let (failure, coverage) = (trial.failure(), trial.coverage().clone());
        let mut text = if self.trace { trial.story() } else { String::new() };
        let outcome = if failure.is_some() { "FAILED" } else { "ok" };
        text += &format!("seed {} {:016x} {outcome}\n", trial.seed(), trial.hash());
        if failure.is_some() {
            let trial = if self.keep_going || self.trace { trial } else { trial.shrink() };
            let (failure, faults) = (trial.failure().unwrap_or_default(), trial.faults());
            text += &format!("  {failure}\n{faults}  Replay: {} {}\n", self.replay, trial.seed());
        }
        Report { text, failed: failure.is_some(), coverage }
    }
}
