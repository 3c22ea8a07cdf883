//! Runs a row's contenders in turn, and prints the medians and the paired ratios.

use std::time::Instant;

use crate::{
    support::{is_selected, ratio, short, spread},
    systems::System,
};

/// One run's operations a second, and other figures with their units.
pub struct Sample {
    pub rate: f64,
    figures: Vec<(&'static str, f64)>,
}

impl Sample {
    pub fn new(rate: f64) -> Self {
        Self { rate, figures: Vec::new() }
    }

    /// Times work that handles `count` things.
    pub async fn of(count: u64, work: impl Future<Output = ()>) -> Self {
        let began = Instant::now();
        work.await;
        let seconds = began.elapsed().as_secs_f64();
        Self::new(count as f64 / seconds).with("ms in all", seconds * 1e3)
    }

    pub fn with(mut self, unit: &'static str, figure: f64) -> Self {
        self.figures.push((unit, figure));
        self
    }
}

/// Runs `work`, which starts servers of its own, on each system in each round.
pub async fn row(
    name: &str,
    rounds: usize,
    systems: &[System],
    work: impl AsyncFn(System) -> Sample,
) {
    prepared_row(name, rounds, systems, async |system| system, async |system| work(*system).await)
        .await;
}

/// The same, for work that goes on with what `prepare` has set up.
pub async fn prepared_row<T>(
    name: &str,
    rounds: usize,
    systems: &[System],
    prepare: impl AsyncFn(System) -> T,
    work: impl AsyncFn(&mut T) -> Sample,
) {
    if !is_selected(name) {
        return;
    }
    println!("{name}");
    let mut contenders = Vec::new();
    let left_out = std::env::var("GRAINERY_BENCH_WITHOUT").unwrap_or_default();
    let is_wanted = |system: &&System| !left_out.split(';').any(|name| name == system.to_string());
    for &system in systems.iter().filter(is_wanted) {
        match system.missing() {
            Some(advice) => println!("    {advice}"),
            None => contenders.push((system, prepare(system).await, Vec::new())),
        }
    }
    for _ in 0..rounds {
        for (_, prepared, samples) in &mut contenders {
            samples.push(work(prepared).await);
        }
    }
    for (system, _, samples) in &contenders {
        println!("    {system}: {}", medians(samples));
        for (peer, _, theirs) in &contenders {
            if peer.is_peer() && !system.is_peer() {
                println!("        {} {peer}", ratio(&rates(samples), &rates(theirs)));
            }
        }
    }
}

fn rates(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(|sample| sample.rate).collect()
}

fn medians(samples: &[Sample]) -> String {
    let [low, median, high] = spread(rates(samples)).map(short);
    let mut parts = vec![format!("{median}/s ({low} to {high})")];
    for (at, (unit, _)) in samples[0].figures.iter().enumerate() {
        let median = spread(samples.iter().map(|sample| sample.figures[at].1).collect())[1];
        let figure = if median < 0.1 { format!("{median:.4}") } else { short(median) };
        parts.push(format!("{figure} {unit}"));
    }
    parts.join(", ")
}
