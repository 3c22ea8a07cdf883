//! The commands that read or write one key.

use std::{
    ffi::OsString,
    io::{self, BufWriter, IsTerminal, Read, Write},
    time::Duration,
};

use futures::TryStreamExt;
use grainery::{
    grpc::{Connection, RemoteTree},
    tree::{KeyRange, Mode, Value, limits::MAX_VALUE_BYTES},
};

use super::Described;
use crate::cli::{
    Error, Outcome, Result,
    error::{Attempt, fail},
    output::{note, quoted, say},
};

#[derive(clap::Args)]
struct Place {
    /// The tree's name
    tree: String,
    /// The key. Put `--` first if it starts with a dash
    key: OsString,
}

#[derive(clap::Args)]
struct Lifetime {
    /// Expire after this long, such as 30s, 15m or 7d
    #[arg(long, value_name = "TIME", value_parser = time_to_live)]
    ttl: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    place: Place,
    /// The value, or `-` to read it from standard input
    #[arg(allow_negative_numbers = true)]
    value: OsString,
    #[command(flatten)]
    lifetime: Lifetime,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Del {
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Incr {
    #[command(flatten)]
    place: Place,
    /// How much to add, which may be negative
    #[arg(default_value_t = 1, allow_negative_numbers = true)]
    n: i64,
    #[command(flatten)]
    lifetime: Lifetime,
}

#[derive(clap::Args)]
pub struct Add {
    #[command(flatten)]
    place: Place,
    /// What to add to the set
    #[arg(allow_negative_numbers = true)]
    member: OsString,
    #[command(flatten)]
    lifetime: Lifetime,
}

#[derive(clap::Args)]
pub struct Remove {
    #[command(flatten)]
    place: Place,
    /// What to remove from the set
    #[arg(allow_negative_numbers = true)]
    member: OsString,
}

fn time_to_live(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text).map_err(|why| why.to_string())? {
        Duration::ZERO => Err("it must be above zero; leave it out for no expiry".into()),
        span => Ok(span),
    }
}

impl Place {
    fn key(&self) -> &[u8] {
        self.key.as_encoded_bytes()
    }

    async fn to_write(&self, site: &Connection, needed: Mode) -> Result<RemoteTree> {
        let described = Described::open(site, &self.tree).await?;
        let (name, mode) = (&self.tree, described.mode);
        if mode != needed {
            let commands = match mode {
                Mode::Lww => "`put`",
                Mode::OrSet => "`add` and `remove`",
                Mode::PnCounter => "`incr`",
            };
            fail!(
                "the tree `{name}` is in {mode} mode, so it takes {commands}; this command needs \
                 a tree that is listed with mode = \"{needed}\""
            );
        }
        described.warn_if_local();
        Ok(described.tree)
    }
}

impl Lifetime {
    fn apply(&self, tree: RemoteTree) -> RemoteTree {
        self.ttl.map_or(tree.clone(), |ttl| tree.with_ttl(ttl))
    }
}

impl Put {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let tree = self.lifetime.apply(self.place.to_write(site, Mode::Lww).await?);
        let value = if self.value == "-" { read_value()? } else { self.value.into_encoded_bytes() };
        tree.put(self.place.key(), value).await?;
        Ok(Outcome::Success)
    }
}

fn read_value() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let mut bounded = io::stdin().take(MAX_VALUE_BYTES as u64 + 1);
    if bounded.read_to_end(&mut value).cannot("read standard input")? > MAX_VALUE_BYTES {
        fail!("the value is over the limit of {} MiB", MAX_VALUE_BYTES >> 20);
    }
    Ok(value)
}

impl Get {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let Described { tree, mode, name, .. } = Described::open(site, &self.place.tree).await?;
        let (key, mut found) = (self.place.key(), false);
        let mut out = BufWriter::new(io::stdout());
        let mut show = |value| {
            found = true;
            print(&mut out, value).map_err(Error::Output)
        };
        if mode == Mode::OrSet {
            let mut members = tree.scan(KeyRange::single(key)).await?;
            while let Some(member) = members.try_next().await? {
                show(member.value)?;
            }
        } else {
            tree.get(key).await?.map(&mut show).transpose()?;
        }
        out.flush().map_err(Error::Output)?;
        if !found {
            note(format_args!("the key {} is not found in `{name}`", quoted(key)));
        }
        Ok(if found { Outcome::Success } else { Outcome::Negative })
    }
}

/// A value goes to a pipe or file exactly as it was stored.
fn print(out: &mut impl Write, value: Value) -> io::Result<()> {
    match value {
        Value::Counter(count) => writeln!(out, "{count}"),
        Value::Bytes(bytes) if bytes.ends_with(b"\n") || !io::stdout().is_terminal() => {
            out.write_all(&bytes)
        }
        Value::Bytes(bytes) | Value::Member(bytes) => {
            out.write_all(&bytes).and_then(|()| writeln!(out))
        }
    }
}

impl Del {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let described = Described::open(site, &self.place.tree).await?;
        described.warn_if_local();
        described.tree.delete(self.place.key()).await?;
        Ok(Outcome::Success)
    }
}

impl Incr {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let tree = self.lifetime.apply(self.place.to_write(site, Mode::PnCounter).await?);
        say(tree.increment(self.place.key(), self.n).await?)?;
        Ok(Outcome::Success)
    }
}

impl Add {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let tree = self.lifetime.apply(self.place.to_write(site, Mode::OrSet).await?);
        tree.add(self.place.key(), self.member.as_encoded_bytes()).await?;
        Ok(Outcome::Success)
    }
}

impl Remove {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let tree = self.place.to_write(site, Mode::OrSet).await?;
        tree.remove(self.place.key(), self.member.as_encoded_bytes()).await?;
        Ok(Outcome::Success)
    }
}
