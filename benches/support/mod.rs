//! Times Grainery beside a peer. The machine's speed drifts, so the two take turns, and the figure
//! that counts is the median of the paired ratios.

#![allow(dead_code, reason = "each benchmark uses its own part")]
#![allow(clippy::disallowed_methods, reason = "benchmarks run on the real clock")]

use std::time::Instant;

use tokio::runtime::{Builder, Runtime};

/// A runtime with two workers, as every figure in the docs was measured on.
pub fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime starts")
}

/// Whether the command line, as in `cargo bench -- word`, selects this row.
pub fn is_selected(name: &str) -> bool {
    let mut words = std::env::args().skip(1).filter(|word| !word.starts_with('-')).peekable();
    words.peek().is_none() || words.any(|word| name.contains(&word))
}

/// How many times a second `work` does its `count` operations.
pub async fn rate(count: u64, work: impl Future<Output = ()>) -> f64 {
    let began = Instant::now();
    work.await;
    count as f64 / began.elapsed().as_secs_f64()
}

/// Something that does the work once and returns its rate, with its name.
pub type Contender<'a> = (&'a str, &'a mut dyn FnMut() -> f64);

/// Runs `ours` and each peer in turn, `rounds` times, and prints the rates and ratios.
pub fn compare(name: &str, rounds: usize, ours: &mut dyn FnMut() -> f64, peers: &mut [Contender]) {
    if !is_selected(name) {
        return;
    }
    let (mut own, mut theirs) = (Vec::new(), vec![Vec::new(); peers.len()]);
    for _ in 0..rounds {
        own.push(ours());
        peers.iter_mut().zip(&mut theirs).for_each(|((_, run), rates)| rates.push(run()));
    }
    println!("{name}: {}/s", short(spread(own.clone())[1]));
    for ((peer, _), rates) in peers.iter().zip(theirs) {
        println!("    {} {peer}, at {}/s", ratio(&own, &rates), short(spread(rates.clone())[1]));
    }
}

/// The median of the paired ratios, and their spread.
pub fn ratio(ours: &[f64], theirs: &[f64]) -> String {
    let [low, median, high] = spread(ours.iter().zip(theirs).map(|(a, b)| a / b).collect());
    format!("{median:.2}x ({low:.2} to {high:.2})")
}

/// The lowest, the median and the highest.
pub fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

/// The value that this percentage of them are within.
pub fn percentile(values: &mut [f32], percent: usize) -> f64 {
    (*values.select_nth_unstable_by((values.len() - 1) * percent / 100, f32::total_cmp).1).into()
}

/// A number to three figures or so, such as `4.55M`.
pub fn short(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e3.. => format!("{:.1}k", value / 1e3),
        _ => format!("{value:.2}"),
    }
}

/// This process's resident memory in bytes, where Linux's `/proc` tells it.
pub fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
