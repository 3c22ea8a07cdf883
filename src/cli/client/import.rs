//! `grainery import`: one pass to check the file and one to send it, so memory stays flat.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};

use grainery::{
    grpc::{ClientError, Connection, RemoteTree, proto::Mutation, tonic::Code},
    tree::Value,
};
use prost::Message;
use tokio::time::{Instant, sleep};

use super::Described;
use crate::cli::{
    Outcome, Result,
    error::{Attempt, fail},
    input,
    output::{self, Unit, counted, printable, roughly, say},
    records::Records,
};

const BATCH_BYTES: usize = 1 << 20;
const BATCH_RECORDS: u64 = 32_768;
/// How long a server that says it is busy is waited for.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Import {
    /// The tree's name
    tree: String,
    /// The records, or `-` for standard input
    file: PathBuf,
}

#[derive(Default)]
struct Batch {
    mutations: Vec<Mutation>,
    records: u64,
}

impl Import {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let (began, path) = (Instant::now(), &self.file);
        let described = Described::open(site, &self.tree).await?;
        let mut file = rereadable(path)?;
        let length = file.metadata().reading(path)?.len();

        let bar = output::progress("Checking", Unit::Bytes, Some(length));
        let total = Records::new(bar.wrap_read((&file).take(length)), path, described.mode)
            .try_fold(0, |count, record| record.map(|_| count + 1))
            .or_else(|why| fail!("{why}\nNothing was written."))?;
        drop(bar);
        described.warn_if_local();

        file.rewind().reading(path)?;
        let records = Records::new(file.take(length), path, described.mode);
        let bar = output::progress("Importing", Unit::Rows, Some(total));
        if let Err(why) = send_all(&described.tree, records, |count| bar.inc(count)).await {
            let (why, done) = (printable(&why.to_string()), bar.position());
            fail!(
                "{why}\n{done} of {total} records are known to be written; it is safe to import again."
            );
        }
        drop(bar);
        let (total, took) = (counted(total, "record"), roughly(began.elapsed()));
        say(format_args!("Imported {total} into `{}` in {took}.", self.tree))?;
        Ok(Outcome::Success)
    }
}

/// The file itself, or a copy of what can be read only once.
fn rereadable(path: &Path) -> Result<File> {
    if !input::is_standard(path) && path.is_file() {
        return File::open(path).reading(path);
    }
    let (mut source, _) = input::open(path)?;
    let mut copy = tempfile::tempfile().cannot("make a temporary file")?;
    io::copy(&mut source, &mut copy).and_then(|_| copy.rewind()).reading(path)?;
    Ok(copy)
}

/// Batches go one at a time, so that a later line wins. The next is read while one is in flight.
async fn send_all(tree: &RemoteTree, mut records: Records<'_>, sent: impl Fn(u64)) -> Result<()> {
    let mut batch = next_batch(&mut records)?;
    while batch.records > 0 {
        let sending = tokio::spawn(send(tree.clone(), batch.mutations));
        let next = next_batch(&mut records);
        sending.await.cannot("send a batch")??;
        sent(batch.records);
        batch = next?;
    }
    Ok(())
}

fn next_batch(records: &mut Records<'_>) -> Result<Batch> {
    let (mut batch, mut bytes) = (Batch::default(), 0);
    while bytes < BATCH_BYTES && batch.records < BATCH_RECORDS {
        let Some(record) = records.next().transpose()? else { break };
        // A counter ends up with the record's value, however often the file is imported.
        if matches!(record.value, Value::Counter(_)) {
            batch.mutations.push(Mutation::delete(&record.key));
        }
        let mutation = Mutation::from(record);
        bytes += mutation.encoded_len();
        batch.mutations.push(mutation);
        batch.records += 1;
    }
    Ok(batch)
}

async fn send(tree: RemoteTree, mutations: Vec<Mutation>) -> Result<(), ClientError> {
    let began = Instant::now();
    loop {
        match tree.write(mutations.clone()).await {
            Err(ClientError::Failed {
                code: Code::ResourceExhausted | Code::Unavailable, ..
            }) if began.elapsed() < PATIENCE => {}
            written => return written,
        }
        sleep(RETRY_DELAY).await;
    }
}
