//! Files of records, in JSON Lines.

mod line;

use std::{
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use grainery::tree::{Entry, Mode, limits::MAX_VALUE_BYTES};

pub use self::line::write;
use super::{
    Result,
    error::{Attempt, fail},
    input,
};

/// Room for the largest value with every byte escaped.
const MAX_LINE_BYTES: usize = 8 * MAX_VALUE_BYTES;
const BUFFER_BYTES: usize = 256 << 10;

/// The records of a file, each checked against what a tree in one mode accepts.
pub struct Records<'a> {
    source: BufReader<Box<dyn Read + Send + 'a>>,
    name: PathBuf,
    mode: Mode,
    line: Vec<u8>,
    number: u64,
}

impl<'a> Records<'a> {
    pub fn new(source: impl Read + Send + 'a, path: &Path, mode: Mode) -> Self {
        Self {
            source: BufReader::with_capacity(BUFFER_BYTES, Box::new(input::as_utf8(source))),
            name: if input::is_standard(path) { "standard input".into() } else { path.into() },
            mode,
            line: Vec::new(),
            number: 0,
        }
    }

    fn read(&mut self) -> Result<Option<Entry>> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut bounded = self.source.by_ref().take(MAX_LINE_BYTES as u64 + 1);
            let parsed = match bounded.read_until(b'\n', &mut self.line).reading(&self.name)? {
                0 => return Ok(None),
                1..=MAX_LINE_BYTES => line::parse(&self.line, self.mode),
                _ => Err(format!(
                    "it is over {} MiB; put one record on each line",
                    MAX_LINE_BYTES >> 20
                )),
            };
            match parsed {
                Ok(None) => {}
                Ok(entry) => return Ok(entry),
                Err(why) => fail!("{}, line {}: {why}", self.name.display(), self.number),
            }
        }
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        self.read().transpose()
    }
}
