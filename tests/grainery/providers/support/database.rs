//! A throwaway PostgreSQL server on loopback, from Debian's package.

use std::{
    fs,
    os::unix::{fs::MetadataExt, fs::PermissionsExt, fs::chown, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use super::{certificates::Authority, free_port, run};

pub const PASSWORD: &str = "hunter2-in-a-url";

pub struct Database {
    directory: TempDir,
    port: u16,
    /// PostgreSQL refuses to run as root.
    owner: Option<u32>,
}

impl Database {
    pub fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let as_root = fs::metadata(&directory).unwrap().uid() == 0;
        let owner = as_root.then(|| run(Command::new("id").args(["-u", "postgres"])));
        let owner = owner.map(|id| id.trim().parse().unwrap());
        chown(&directory, owner, None).unwrap();
        let database = Self { directory, port: free_port(), owner };

        let authority = Authority::new();
        let (certificate, key) = authority.issue("127.0.0.1");
        database.write("ca.pem", &authority.pem());
        database.write("password", PASSWORD);
        let setup = "-D data -U app -A scram-sha-256 --pwfile password --no-sync --no-locale";
        run(database.tool("initdb").args(setup.split(' ')));
        database.write("data/server.crt", &certificate);
        database.write("data/server.key", &key);
        // The last two are settings that the provider must override.
        let settings = format!(
            "listen_addresses = '127.0.0.1'\nport = {}\nunix_socket_directories = ''\nssl = on\n\
             synchronous_commit = off\ndefault_transaction_isolation = 'repeatable read'\n",
            database.port
        );
        database.write("data/postgresql.auto.conf", &settings);
        database.resume();
        database
    }

    pub fn url(&self) -> String {
        format!("postgres://app:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    pub fn authority_file(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    pub fn sql(&self, query: &str) -> String {
        run(self.tool("psql").args([&self.url(), "-XAtc", query])).trim().into()
    }

    /// Stops with no checkpoint, so that the next start recovers from the log.
    pub fn crash(&self) {
        run(&mut self.stop());
    }

    pub fn resume(&self) {
        run(self.tool("pg_ctl").args(["start", "-w", "-D", "data", "-l", "log"]));
    }

    fn stop(&self) -> Command {
        let mut command = self.tool("pg_ctl");
        command.args(["stop", "-w", "-D", "data", "-m", "immediate"]);
        command
    }

    fn write(&self, name: &str, content: &str) {
        let path = self.directory.path().join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        chown(&path, self.owner, None).unwrap();
    }

    fn tool(&self, name: &str) -> Command {
        let versions = fs::read_dir("/usr/lib/postgresql").expect("install the postgresql package");
        let newest = versions.map(|version| version.unwrap().path()).max().unwrap();
        let mut command = Command::new(newest.join("bin").join(name));
        command.current_dir(&self.directory);
        if let Some(owner) = self.owner {
            command.uid(owner);
        }
        command
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        _ = self.stop().output();
    }
}
