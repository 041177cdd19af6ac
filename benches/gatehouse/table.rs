//! The results, as a Markdown table.

use std::{fmt, time::Duration};

#[derive(Default)]
pub struct Table(Vec<String>);

impl Table {
    /// `detail` holds the figures behind `value`.
    pub fn at_most(&mut self, measure: &str, value: f64, limit: f64, unit: &str, detail: &str) {
        let verdict = if value <= limit { "met" } else { "**missed**" };
        let detail = if detail.is_empty() { String::new() } else { format!(" ({detail})") };
        self.push(format!("| {measure} | {}{unit}{detail} | {limit}{unit} | {verdict} |", round(value)));
    }

    /// A figure that has no target, and explains one that has.
    pub fn aside(&mut self, measure: &str, result: &str) {
        self.push(format!("| {measure} | {result} | | |"));
    }

    pub fn ratio(&mut self, measure: &str, ours: Duration, base: Duration, limit: f64) {
        self.at_most(
            measure,
            ours.div_duration_f64(base),
            limit,
            "×",
            &format!("{} against {}", show(ours), show(base)),
        );
    }

    /// Reports the round with the median ratio, and the ratios of all.
    pub fn rounds(&mut self, measure: &str, rounds: &[(Duration, Duration)], limit: f64) {
        let ratio = |(ours, base): &(Duration, Duration)| ours.div_duration_f64(*base);
        let mut sorted = rounds.to_vec();
        sorted.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let (median, all) =
            (sorted[sorted.len() / 2], rounds.iter().map(|it| round(ratio(it))).collect::<Vec<_>>());
        let detail = format!("{} against {}; the rounds gave {all:?}", show(median.0), show(median.1));
        self.at_most(measure, ratio(&median), limit, "×", &detail);
    }

    /// The slope of cost over size on logarithmic axes: 1 is linear, and 2 is quadratic.
    pub fn growth(&mut self, measure: &str, costs: [(u32, Duration); 3]) {
        let points = costs.map(|(size, cost)| (f64::from(size).ln(), cost.as_secs_f64().ln()));
        let mean = points.iter().map(|(x, _)| x).sum::<f64>() / 3.0;
        let slope = points.iter().map(|(x, y)| (x - mean) * y).sum::<f64>()
            / points.iter().map(|(x, _)| (x - mean).powi(2)).sum::<f64>();
        let detail = costs.map(|(size, cost)| format!("{} for {size}", show(cost))).join(", ");
        self.at_most(&format!("Growth exponent of {measure}"), slope, 1.2, "", &detail);
    }

    pub fn seconds(&mut self, measure: &str, took: Duration, limit: f64, detail: &str) {
        self.at_most(measure, took.as_secs_f64(), limit, " s", detail);
    }

    fn push(&mut self, row: String) {
        eprintln!("{row}");
        self.0.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Measure | Result | At most | Target |\n|---|---|---|---|")?;
        self.0.iter().try_for_each(|row| writeln!(f, "{row}"))
    }
}

pub fn show(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..2000 => format!("{micros} µs"),
        ..500_000 => format!("{:.1} ms", time.as_secs_f64() * 1e3),
        _ => format!("{:.2} s", time.as_secs_f64()),
    }
}

pub fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort_unstable();
    times[times.len() * percent / 100]
}

fn round(value: f64) -> f64 {
    let scale = if value < 10.0 { 100.0 } else { 10.0 };
    (value * scale).round() / scale
}
