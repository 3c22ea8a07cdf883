//! What `#[sim::test]` runs: the choice of seeds, the replay check, and the report of a failure.

use std::{env, fs, io, ops::Range, path::PathBuf};

use super::{Mode, Run, Verdict, execute, run, run_real_time, shrink};
use crate::{Seed, Sim, What, chaos::FAULT_NOTE};

/// How many entries of the trace a failure prints.
const TAIL: usize = 40;

impl Sim {
    /// The macro reaches this through the type of the test's argument, whatever the path to it.
    /// `seeds` is `None` on real time.
    #[doc(hidden)]
    #[track_caller]
    pub fn run_test<V: Verdict>(
        package: &str,
        path: &str,
        seeds: Option<u64>,
        test: impl AsyncFn(Sim) -> V,
    ) {
        let harness = Harness { package, path };
        let outcome = match seeds {
            Some(count) => harness.run_seeds(count, test),
            None => harness.run_real_time(test),
        };
        if let Err(report) = outcome {
            panic!("{report}");
        }
    }
}

struct Harness<'a> {
    package: &'a str,
    /// The test's path, which begins with its crate.
    path: &'a str,
}

impl Harness<'_> {
    fn run_seeds<V: Verdict>(
        &self,
        count: u64,
        test: impl AsyncFn(Sim) -> V,
    ) -> Result<(), String> {
        if let Some(seed) = setting("GRAINERY_SEED") {
            let seed: Seed = seed.parse().map_err(|error| format!("GRAINERY_SEED: {error}"))?;
            let run = run(seed, &test);
            self.check_replay(&run, &test)?;
            self.judge(&run)?;
            let summary = format!("Seed {} passed.", run.seed);
            println!("{summary}\n{}", self.timeline(&run, &summary));
            return Ok(());
        }
        let seeds = setting("GRAINERY_SEEDS").map_or(Ok(0..count), |text| seed_range(&text))?;
        for seed in seeds.clone() {
            let run = run(seed, &test);
            if seed == seeds.start || run.outcome.is_err() {
                self.check_replay(&run, &test)?;
            }
            self.judge(&shrink(run, &test))?;
        }
        Ok(())
    }

    fn run_real_time<V: Verdict>(&self, test: impl AsyncFn(Sim) -> V) -> Result<(), String> {
        let run = run_real_time(test);
        let Err(failure) = &run.outcome else { return Ok(()) };
        Err(self.report(&run, &format!("On real time, {failure}")))
    }

    fn check_replay<V: Verdict>(
        &self,
        first: &Run,
        test: impl AsyncFn(Sim) -> V,
    ) -> Result<(), String> {
        let second = execute(first.seed.clone(), Mode::Quiet, test);
        let outcomes = || {
            let [a, b] = [first, &second].map(|run| match &run.outcome {
                Ok(()) => "the test passed".to_owned(),
                Err(failure) => failure.to_string(),
            });
            (a != b).then(|| format!("the outcome differs\n  first run:  {a}\n  second run: {b}"))
        };
        let Some(difference) = first.trace.first_difference(&second.trace).or_else(outcomes) else {
            return Ok(());
        };
        let failure = first.outcome.as_ref().err();
        let failure = failure.map(|failure| format!("\nIn the first run, {failure}"));
        let summary = format!(
            "Seed {} does not replay: {difference}\n\
             Look for the system's clock or randomness, a thread, the order of a `HashMap`, \
             a `select!` without `biased`, or state that outlives a run.{}",
            first.seed,
            failure.unwrap_or_default(),
        );
        Err(self.report(first, &(summary + &self.replay_command(first))))
    }

    fn judge(&self, run: &Run) -> Result<(), String> {
        let Err(failure) = &run.outcome else { return Ok(()) };
        let mut summary = format!("With seed {}, {failure}", run.seed);
        let faults = run.trace.entries().filter_map(|entry| match &entry.what {
            What::Note(text) if text.starts_with(FAULT_NOTE) => {
                Some(format!("\n  {text}, at {:.3}s", entry.at.as_secs_f64()))
            }
            _ => None,
        });
        summary.extend(faults);
        Err(self.report(run, &(summary + &self.replay_command(run))))
    }

    fn replay_command(&self, run: &Run) -> String {
        let name = self.path.split_once("::").map_or(self.path, |(_, name)| name);
        format!(
            "\nReplay: GRAINERY_SEED={} cargo test -p {} {name} -- --exact",
            run.seed, self.package
        )
    }

    fn report(&self, run: &Run, summary: &str) -> String {
        let (tail, timeline) = (run.trace.tail(TAIL), self.timeline(run, summary));
        format!("The trace ends:\n{tail}\n{summary}\n{timeline}")
    }

    fn timeline(&self, run: &Run, summary: &str) -> String {
        match self.save(run, &run.trace.to_html(&format!("{}\n{summary}", self.path))) {
            Ok(file) => format!("Timeline: {}", file.display()),
            Err(error) => format!("The timeline could not be written: {error}"),
        }
    }

    /// Writes beside the test's executable, which keeps it within cargo's target directory.
    fn save(&self, run: &Run, page: &str) -> io::Result<PathBuf> {
        let directory = env::current_exe()?.with_file_name("timelines");
        fs::create_dir_all(&directory)?;
        let name = format!("{}-{}.html", self.path.replace("::", "."), run.seed.number);
        let file = directory.join(name);
        fs::write(&file, page)?;
        Ok(file)
    }
}

/// An empty variable counts as unset, as CI systems leave them.
fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn seed_range(text: &str) -> Result<Range<u64>, String> {
    let (start, end) = text.split_once("..").unwrap_or(("0", text));
    match (start.trim().parse(), end.trim().parse()) {
        (Ok(start), Ok(end)) if start < end => Ok(start..end),
        _ => Err(format!(
            "GRAINERY_SEEDS: {text:?} names no seeds; write a count such as 1000, or a range such \
             as 5..90"
        )),
    }
}
