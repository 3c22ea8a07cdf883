use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::{TempDir, tempdir};

use super::run;

/// ext4 on a loop image. The image holds only what the file system has sent to its disk.
pub struct Disk(TempDir);

impl Disk {
    pub fn format(size: &str) -> Self {
        Self::mount(|image| {
            run(Command::new("mkfs.ext4").args(["-q", "-m0", "-b4096"]).arg(image).arg(size));
        })
    }

    /// What a power cut would leave.
    pub fn copy(&self) -> Self {
        let original = self.0.path().join("image");
        Self::mount(|image| _ = run(Command::new("cp").arg(original).arg(image)))
    }

    fn mount(make: impl FnOnce(&Path)) -> Self {
        let disk = Self(tempdir().unwrap());
        let image = disk.0.path().join("image");
        make(&image);
        fs::create_dir(disk.root()).unwrap();
        run(Command::new("mount").args(["-o", "loop,commit=600"]).arg(image).arg(disk.root()));
        disk
    }

    /// Takes all the free space, until the returned file is removed.
    pub fn fill(&self) -> PathBuf {
        let ballast = self.root().join("ballast");
        // It fails, having taken all that there is.
        Command::new("fallocate").args(["-l", "4G"]).arg(&ballast).output().unwrap();
        ballast
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    pub fn store(&self) -> PathBuf {
        self.root().join("data/store")
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.root()).output();
    }
}
