//! `grainery backup` and `grainery restore`.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    path::PathBuf,
    thread,
};

use bytes::Bytes;
use bytesize::ByteSize;
use futures::{TryStreamExt, stream};
use grainery::{grpc::Connection, tree::estimate_backup_size};
use tempfile::NamedTempFile;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::Described;
use crate::cli::{
    Outcome, Result,
    error::{Attempt, fail},
    input, interruptible,
    output::{self, Unit, roughly, say},
};

const PART_BYTES: u64 = 1 << 20;
const PARTS_AHEAD: usize = 2;
/// A backup has described itself well before this.
const DESCRIPTION_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Backup {
    /// The tree's name
    tree: String,
    /// Where to save it, or `-` for standard output
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct Restore {
    /// The tree to replace, which must have the backup's mode
    tree: String,
    /// The backup, or `-` for standard input. It is checked whole before anything changes
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let (began, path) = (Instant::now(), &self.file);
        if input::is_standard(path) {
            return self.stream(site, io::stdout()).await;
        } else if path.exists() && !path.is_file() {
            return self.stream(site, File::create(path).writing(path)?).await;
        }
        let size = interruptible(self.replace_file(site)).await?;
        let (name, size, took) = (&self.tree, ByteSize(size), roughly(began.elapsed()));
        say(format_args!("Saved `{name}` to {} ({size}) in {took}.", path.display()))?;
        Ok(Outcome::Success)
    }

    /// Prints nothing else, since a pipe or device may be standard output by another name.
    async fn stream(&self, site: &Connection, out: impl Write + IsTerminal) -> Result<Outcome> {
        if out.is_terminal() {
            fail!("a backup is not text; name a file, or redirect standard output");
        }
        self.copy(site, out).await.map(|_| Outcome::Success)
    }

    async fn replace_file(&self, site: &Connection) -> Result<u64> {
        // Through a symbolic link, it is the target that is replaced.
        let path = &fs::canonicalize(&self.file).or_else(|_| std::path::absolute(&self.file));
        let path = path.as_ref().writing(&self.file)?;
        let directory = path.with_file_name("");
        fs::metadata(&directory).writing(&self.file)?;
        let draft = NamedTempFile::with_prefix_in(".grainery-", &directory).writing(&self.file)?;
        let size = self.copy(site, draft.as_file()).await?;
        draft.as_file().sync_all().writing(&self.file)?;
        draft.persist(path).writing(&self.file)?;
        #[cfg(unix)]
        File::open(directory).and_then(|directory| directory.sync_all()).writing(&self.file)?;
        Ok(size)
    }

    async fn copy(&self, site: &Connection, mut out: impl Write) -> Result<u64> {
        let bar = output::progress("Backing up", Unit::Bytes, None);
        let (mut parts, mut start) = (site.tree(&self.tree).backup().await?, Vec::new());
        while let Some(part) = parts.try_next().await? {
            out.write_all(&part).cannot("write the backup")?;
            if start.len() < DESCRIPTION_BYTES {
                start.extend_from_slice(&part);
            }
            let estimate = estimate_backup_size(&start).unwrap_or_default();
            output::advance(&bar, Unit::Bytes, bar.position() + part.len() as u64, estimate);
        }
        out.flush().cannot("write the backup")?;
        Ok(bar.position())
    }
}

impl Restore {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let (began, path) = (Instant::now(), &self.file);
        let (file, length) = input::open(path)?;
        let described = Described::open(site, &self.tree).await?;
        let bar = output::progress("Restoring", Unit::Bytes, length);
        let ((queue, mut parts), (failure, mut failed)) =
            (mpsc::channel(PARTS_AHEAD), oneshot::channel());
        let (mut file, shown) = (bar.wrap_read(file), bar.clone());
        let read = move || match feed(&mut file, &queue) {
            Ok(()) => output::keep_waiting(&shown, "Replacing the tree"),
            Err(error) => _ = failure.send(error),
        };
        thread::Builder::new().spawn(read).cannot("start a thread")?;
        let restored = described.tree.restore(stream::poll_fn(move |cx| parts.poll_recv(cx))).await;
        bar.finish_and_clear();
        // To the server, a file that could not be read has only ended early.
        failed.try_recv().map_or(Ok(()), Err).reading(path)?;
        restored?;

        described.warn_if_local();
        let (name, took) = (&self.tree, roughly(began.elapsed()));
        say(format_args!("Restored `{name}` from {} in {took}.", path.display()))?;
        Ok(Outcome::Success)
    }
}

/// Until the file ends, or the server has refused it.
fn feed(file: &mut impl Read, queue: &mpsc::Sender<Bytes>) -> io::Result<()> {
    loop {
        let mut part = Vec::with_capacity(PART_BYTES as usize);
        let size = file.take(PART_BYTES).read_to_end(&mut part)?;
        if size == 0 || queue.blocking_send(part.into()).is_err() {
            return Ok(());
        }
    }
}
