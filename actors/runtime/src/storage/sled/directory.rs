//! The store's directory: its lock, its format version, and sled's files inside it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};

use super::{from_io, from_sled};
use crate::storage::StorageError;

const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "grainery sled ";
const SEAL_FILE: &str = "seal";

/// sled puts a node of over a quarter of a segment in a blob file, which it never syncs.
const SEGMENT_BYTES: usize = 8 << 20;
const CACHE_BYTES: u64 = 64 << 20;

/// A locked directory in a format that this build reads.
pub(super) struct Directory {
    pub path: PathBuf,
    lock: File,
}

impl Directory {
    pub fn lock(path: &Path) -> Result<Self, StorageError> {
        let path = std::path::absolute(path).map_err(from_io)?;
        let cannot_open = |error| blame(&path, from_io(error));
        create_durably(&path).map_err(cannot_open)?;
        let format = path.join(FORMAT_FILE);
        if path.join("db").exists() && !format.exists() {
            return Err(refuse(&path, "holds something other than a Grainery store"));
        }
        let mut options = File::options();
        let lock =
            options.read(true).append(true).create(true).open(format).map_err(cannot_open)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => refuse(
                &path,
                "is locked, because it is already open; stop the process that has it, or use \
                 another directory",
            ),
            TryLockError::Error(error) => cannot_open(error),
        })?;
        let directory = Self { path, lock };
        directory.check_format()?;
        Ok(directory)
    }

    fn check_format(&self) -> Result<(), StorageError> {
        let mut text = Vec::new();
        (&self.lock).take(64).read_to_end(&mut text).map_err(from_io)?;
        if text.is_empty() && !self.path.join("db").exists() {
            (&self.lock)
                .write_all(format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())
                .map_err(from_io)?;
            return self.lock.sync_all().and_then(|()| sync(&self.path)).map_err(from_io);
        }
        let text = String::from_utf8_lossy(&text);
        match text.strip_prefix(FORMAT_PREFIX).and_then(|version| version.trim().parse().ok()) {
            Some(FORMAT) => Ok(()),
            Some(found) if found > FORMAT => {
                let what = format!("the store in {}", self.path.display());
                Err(StorageError::NewerFormat { what, found, known: FORMAT })
            }
            _ => Err(StorageError::Corrupt(format!(
                "{} does not name a format version",
                self.path.join(FORMAT_FILE).display()
            ))),
        }
    }

    /// Opens sled, and its data file for syncing.
    pub fn open_sled(&self) -> Result<(sled::Db, File), StorageError> {
        // Without sled's periodic flusher, every write to the file is followed by one of our syncs.
        let config = || {
            sled::Config::new()
                .path(&self.path)
                .segment_size(SEGMENT_BYTES)
                .cache_capacity(CACHE_BYTES)
                .flush_every_ms(None)
        };
        // sled's own lock outlives a closed database until its I/O threads let go.
        let patience =
            ConstantBuilder::new().with_delay(Duration::from_millis(2)).with_max_times(5000);
        let db = (|| config().open())
            .retry(patience)
            .sleep(park)
            .when(|error| error.to_string().contains("could not acquire lock"))
            .call()
            .map_err(from_sled)?;
        sync(&self.path.join("conf")).and_then(|()| sync(&self.path)).map_err(from_io)?;
        Ok((db, File::options().write(true).open(self.path.join("db")).map_err(from_io)?))
    }

    pub fn free_bytes(&self) -> Result<u64, StorageError> {
        fs2::available_space(&self.path).map_err(from_io)
    }

    /// Records the rows' digest on closing. sled takes damage in its log for the torn end that a
    /// crash leaves, and would silently open an older state.
    pub fn seal(&self, digest: u64) -> io::Result<()> {
        let mut file = File::create(self.path.join(SEAL_FILE))?;
        file.write_all(&digest.to_be_bytes())?;
        file.sync_all().and_then(|()| sync(&self.path))
    }

    /// Checks the rows against the seal, if the store was closed with one, and removes it.
    pub fn unseal(&self, digest: u64) -> Result<(), StorageError> {
        let seal = self.path.join(SEAL_FILE);
        match fs::read(&seal) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(from_io(error)),
            // A shorter one was cut off by a crash.
            Ok(sealed) if sealed.len() == 8 && sealed != digest.to_be_bytes() => {
                Err(StorageError::Corrupt(format!(
                    "the store in {} no longer holds the rows it was closed with; restore it from \
                     a backup, or delete {} to open what is left",
                    self.path.display(),
                    seal.display()
                )))
            }
            Ok(_) => fs::remove_file(seal).and_then(|()| sync(&self.path)).map_err(from_io),
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing the file is not enough while a child process, just forked, shares it.
        _ = self.lock.unlock();
    }
}

#[expect(clippy::disallowed_methods, reason = "sled is never part of a seeded run")]
fn park(duration: Duration) {
    std::thread::sleep(duration);
}

fn create_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Only Unix can sync a directory, or a file opened for reading.
fn sync(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

fn refuse(path: &Path, why: &str) -> StorageError {
    StorageError::Unavailable(format!("the data directory {} {why}", path.display()))
}

/// Names the store in an error from opening it.
pub(super) fn blame(path: &Path, error: StorageError) -> StorageError {
    match error {
        StorageError::Corrupt(cause) => StorageError::Corrupt(format!(
            "the store in {} cannot be read ({cause}); restore it from a backup",
            path.display()
        )),
        StorageError::Unavailable(cause) => refuse(path, &format!("cannot be opened: {cause}")),
        other => other,
    }
}
