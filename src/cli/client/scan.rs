//! `grainery scan`.

use std::{
    ffi::OsString,
    io::{self, BufWriter, IsTerminal, Write},
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use grainery::{
    grpc::{ClientError, Connection, tonic::Code},
    tree::KeyRange,
};

use crate::cli::{Error, Outcome, Result, output::note, records};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Scan {
    /// The tree's name
    tree: String,
    /// Only keys that start with this
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// Start at this key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    from: Option<OsString>,
    /// Stop before this key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    to: Option<OsString>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

impl Scan {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let bytes = |key: Option<OsString>| key.map(|key| Bytes::from(key.into_encoded_bytes()));
        let bounds = KeyRange { start: bytes(self.from).unwrap_or_default(), end: bytes(self.to) };
        let range = bounds.intersect(&KeyRange::prefix(bytes(self.prefix).unwrap_or_default()));
        let mut entries =
            site.tree(&self.tree).scan(range).await?.take(self.limit.unwrap_or(usize::MAX));
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, io::stdout());
        let mut is_empty = true;
        while let Some(entry) = entries.try_next().await? {
            is_empty = false;
            records::write(&mut out, &entry).map_err(Error::Output)?;
        }
        out.flush().map_err(Error::Output)?;
        if is_empty
            && io::stderr().is_terminal()
            && let Err(ClientError::Failed { code: Code::NotFound, .. }) =
                site.status(Some(&self.tree)).await
        {
            note(format_args!("note: this site has no tree `{}`", self.tree));
        }
        Ok(Outcome::Success)
    }
}
