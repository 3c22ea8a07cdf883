//! The commands that talk to a server.

mod backup;
mod connect;
mod import;
mod keys;
mod reseed;
mod scan;
mod status;
mod verify;

use std::io::{self, IsTerminal};

use grainery::{
    grpc::{Connection, RemoteTree},
    tree::Mode,
};

pub use self::connect::Target;
use super::{Outcome, Result, error::Attempt, output::note};

#[derive(clap::Subcommand)]
pub enum Request {
    /// Store a value
    Put(keys::Put),
    /// Print a value, a counter, or a set's members; exit 1 if the key is not found
    Get(keys::Get),
    /// Delete a value, a counter or a set
    Del(keys::Del),
    /// Add to a counter, and print its new value
    Incr(keys::Incr),
    /// Add a member to a set
    Add(keys::Add),
    /// Remove a member from a set
    Remove(keys::Remove),
    /// Print records as JSON Lines, in byte order of key, from one snapshot
    Scan(scan::Scan),
    /// Load records from JSON Lines
    ///
    /// Each line is like {"key": "Japan/Tokyo", "value": "text"}. A value that is not a string is
    /// stored as its JSON text. Bytes go in `key_base64` and `value_base64`, and `expires_at` is
    /// optional. The file is checked whole first, so one bad line means that nothing is written.
    #[command(verbatim_doc_comment)]
    Import(import::Import),
    /// Show each tree's phase, log and peers
    Status(status::Status),
    /// Seed a tree again from another site, keeping the writes that site has not seen
    Reseed(reseed::Reseed),
    /// Compare a tree with another site's; exit 1 if they differ
    Verify(verify::Verify),
    /// Save a consistent, checksummed snapshot of a tree while writes go on
    Backup(backup::Backup),
    /// Replace a tree's contents with a backup's, here and then at every peer
    Restore(backup::Restore),
}

impl Request {
    pub async fn run(self, target: Target) -> Result<Outcome> {
        let server = target.resolve()?;
        let send = async {
            let site = &server.connect().await?;
            match self {
                Self::Put(command) => command.run(site).await,
                Self::Get(command) => command.run(site).await,
                Self::Del(command) => command.run(site).await,
                Self::Incr(command) => command.run(site).await,
                Self::Add(command) => command.run(site).await,
                Self::Remove(command) => command.run(site).await,
                Self::Scan(command) => command.run(site).await,
                Self::Import(command) => command.run(site).await,
                Self::Status(command) => command.run(site).await,
                Self::Reseed(command) => command.run(site).await,
                Self::Verify(command) => command.run(site).await,
                Self::Backup(command) => command.run(site).await,
                Self::Restore(command) => command.run(site).await,
            }
        };
        send.await.map_err(|error| server.advise(error))
    }
}

/// A tree, and what the server says of it.
struct Described {
    name: String,
    tree: RemoteTree,
    mode: Mode,
    replicated: bool,
}

impl Described {
    async fn open(site: &Connection, name: &str) -> Result<Self> {
        let tree = site.tree(name);
        let description = tree.describe().await?;
        let mode = description.mode.parse().cannot("understand the server")?;
        Ok(Self { name: name.into(), tree, mode, replicated: description.replicated })
    }

    /// A misspelt name makes a new tree, which nobody would expect to stay at one site.
    fn warn_if_local(&self) {
        if !self.replicated && io::stderr().is_terminal() {
            let name = &self.name;
            note(format_args!(
                "note: `{name}` is local to this site; a tree under [trees] is replicated"
            ));
        }
    }
}
