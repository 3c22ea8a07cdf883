//! Runs the current test again in a process of its own, where it plays a part.

use std::{
    env,
    io::{self, BufRead, BufReader},
    process::{self, Command, Stdio},
    thread,
};

use tokio::sync::mpsc;

use super::run;

const PART: &str = "GRAINERY_TEST_PART";
const MARK: &str = "child says: ";

/// In a child, what it was started with. The child exits when its parent does.
pub fn part() -> Option<String> {
    let part = env::var(PART).ok()?;
    let orphaned = || process::exit(io::stdin().lines().count() as i32);
    thread::Builder::new().spawn(orphaned).unwrap();
    Some(part)
}

pub fn say(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

pub struct Child {
    process: process::Child,
    lines: mpsc::UnboundedReceiver<String>,
}

impl Child {
    pub fn start(part: &str) -> Self {
        let mut process = Command::new(env::current_exe().unwrap())
            .args([
                thread::current().name().unwrap(),
                "--exact",
                "--include-ignored",
                "--nocapture",
            ])
            .env(PART, part)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let (said, lines) = mpsc::unbounded_channel();
        let listen = move || {
            let lines = output.lines().map_while(Result::ok);
            lines
                .filter_map(|line| Some(line.split_once(MARK)?.1.to_owned()))
                .try_for_each(|line| said.send(line))
        };
        thread::Builder::new().spawn(listen).unwrap();
        Self { process, lines }
    }

    /// What it said next, or `None` once it has exited.
    pub async fn heard(&mut self) -> Option<String> {
        self.lines.recv().await
    }

    /// The next of the lines that have already come.
    pub fn has_said(&mut self) -> Option<String> {
        self.lines.try_recv().ok()
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, name: &str) {
        run(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.id())]));
    }

    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
