use std::{
    env,
    ffi::OsStr,
    io::{Seek, Write},
    process::{Command, Output},
};

pub struct Run(pub Command);

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub bytes: Vec<u8>,
    pub out: String,
    pub err: String,
}

/// The command, with none of the developer's own settings.
pub fn grainery(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_grainery"));
    for (name, _) in env::vars() {
        if name.starts_with("GRAINERY_") || name.starts_with("LATTICE_") {
            command.env_remove(name);
        }
    }
    command.args(args);
    Run(command)
}

impl Run {
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.0.arg(arg);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn input(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes.as_ref()).and_then(|()| file.rewind()).unwrap();
        self.0.stdin(file);
        self
    }

    pub fn finish(mut self) -> Ran {
        let Output { status, stdout, stderr } = self.0.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { code: status.code(), out: text(&stdout), err: text(&stderr), bytes: stdout }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        let command = format!("{:?}", self.0.get_args());
        let ran = self.finish();
        assert_eq!(ran.code, Some(code), "{command}\n{:.2000}\n{}", ran.out, ran.err);
        ran
    }

    /// Its standard output. Off a terminal, a success prints nothing else.
    #[track_caller]
    pub fn ok(self) -> String {
        let ran = self.exits(0);
        assert_eq!(ran.err, "");
        ran.out
    }

    /// Its message, which must hold each phrase.
    #[track_caller]
    pub fn fails(self, phrases: &[&str]) -> String {
        let Ran { err, .. } = self.exits(2);
        for phrase in phrases {
            assert!(err.contains(phrase), "{phrase:?} is not in: {err}");
        }
        err
    }
}
