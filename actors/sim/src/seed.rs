//! Everything that it takes to replay a run.

use std::{fmt, str::FromStr};

/// A run's seed, and the chaos faults that remain after shrinking.
///
/// Its text form is what `GRAINERY_SEED` takes: `17`, or `17:3,9` for only faults 3 and 9, or
/// `17:` for none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seed {
    /// Every random choice follows from this.
    pub number: u64,
    /// The numbers of the chaos faults to inject, or `None` for all of them.
    pub faults: Option<Vec<usize>>,
}

impl From<u64> for Seed {
    fn from(number: u64) -> Self {
        Self { number, faults: None }
    }
}

impl fmt::Display for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        let Some(faults) = &self.faults else { return Ok(()) };
        write!(f, ":{}", faults.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

/// Text that is not a [`Seed`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a seed; write a number such as 17, or 17:3,9 for only those chaos faults")]
pub struct BadSeed(String);

impl FromStr for Seed {
    type Err = BadSeed;

    fn from_str(text: &str) -> Result<Self, BadSeed> {
        let bad = |_| BadSeed(text.to_owned());
        let (number, faults) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let faults = faults.map(|list| {
            list.trim().split_terminator(',').map(|fault| fault.trim().parse()).collect()
        });
        Ok(Self {
            number: number.trim().parse().map_err(bad)?,
            faults: faults.transpose().map_err(bad)?,
        })
    }
}
