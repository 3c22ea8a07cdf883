//! The store's directory: its lock, its format version, its files and its free space.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use super::{from_io, job::Job};
use crate::storage::StorageError;

const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "grainery sled ";
const DATA_FILES: [&str; 4] = ["conf", "db", "journal", "values"];
pub(super) const SALVAGE_FILE: &str = "salvage";

/// Batches are refused before the disk is really full, because sled cannot then be read or
/// reopened. Those that only delete may use half of this.
const RESERVE_BYTES: u64 = 32 << 20;

/// A locked directory in a format that this build reads.
pub(super) struct Directory {
    pub path: PathBuf,
    /// Whether the store is yet to be made. Writing the format is the last step of that.
    pub is_new: bool,
    lock: File,
}

impl Directory {
    pub fn lock(path: &Path) -> Result<Self, StorageError> {
        let path = std::path::absolute(path).map_err(from_io)?;
        let cannot_open = |error| blame(&path, from_io(error));
        create_durably(&path).map_err(cannot_open)?;
        let format = path.join(FORMAT_FILE);
        if DATA_FILES.iter().any(|name| path.join(name).exists()) && !format.exists() {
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
        let mut directory = Self { path, is_new: false, lock };
        directory.check_format()?;
        Ok(directory)
    }

    fn check_format(&mut self) -> Result<(), StorageError> {
        let mut text = Vec::new();
        (&self.lock).take(64).read_to_end(&mut text).map_err(from_io)?;
        // A process that was killed may have left it unsynced.
        self.lock.sync_all().and_then(|()| sync(&self.path)).map_err(from_io)?;
        self.is_new = text.is_empty() && !self.journal().metadata().is_ok_and(|it| it.len() > 0);
        if self.is_new {
            return self.remove(|name| DATA_FILES.contains(&name) || name.starts_with("snap."));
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

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    pub fn values(&self) -> PathBuf {
        self.path.join("values")
    }

    /// The last step in making a store.
    pub fn complete(&self) -> io::Result<()> {
        for file in [self.journal(), self.values()] {
            File::create(file)?.sync_all()?;
        }
        sync(&self.path)?;
        (&self.lock).write_all(format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())?;
        self.lock.sync_all()
    }

    /// Removes what an interrupted opening has left.
    pub fn remove(&self, is_left_over: impl Fn(&str) -> bool) -> Result<(), StorageError> {
        let remove = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let is_ours = entry.file_name().to_str().is_some_and(&is_left_over);
            if is_ours { fs::remove_file(entry.path()) } else { Ok(()) }
        };
        fs::read_dir(&self.path)
            .and_then(|mut entries| entries.try_for_each(remove))
            .map_err(from_io)
    }

    /// Whether an operator has asked for whatever is left of a damaged store.
    pub fn is_to_be_salvaged(&self) -> bool {
        self.path.join(SALVAGE_FILE).exists()
    }

    pub fn end_salvage(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(SALVAGE_FILE)).and_then(|()| sync(&self.path))
    }

    pub fn free_space(&self) -> FreeSpace {
        FreeSpace(fs2::available_space(&self.path).unwrap_or(u64::MAX))
    }

    /// Closing the file is not enough while a child process, just forked, shares it.
    pub fn unlock(&self) {
        _ = self.lock.unlock();
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.unlock();
    }
}

/// The bytes that are left for a group of batches.
pub(super) struct FreeSpace(u64);

impl FreeSpace {
    pub fn is_ample(&self) -> bool {
        self.0 >= RESERVE_BYTES
    }

    pub fn claim(&mut self, job: &Job) -> Result<(), StorageError> {
        let reserve = if job.heads().next().is_some() { RESERVE_BYTES } else { RESERVE_BYTES / 2 };
        let left = self.0.checked_sub(2 * job.size() as u64).filter(|&left| left >= reserve);
        self.0 = left.ok_or(StorageError::Full)?;
        Ok(())
    }
}

fn create_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Only Unix can sync a directory, or a file opened for reading.
pub(super) fn sync(path: &Path) -> io::Result<()> {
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
