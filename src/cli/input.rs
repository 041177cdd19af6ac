//! Files that the user names.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

use crate::config::{self, Config};

/// This limit is far more than the manifests of any one application need.
pub const MAX_MANIFESTS: usize = 32 << 20;

/// Reads a file, or standard input for `-`, and gives it to `parse`. An error names the file.
pub fn read<T, E: std::error::Error + Send + Sync + 'static>(
    path: &Path,
    limit: usize,
    parse: impl FnOnce(&[u8]) -> Result<T, E>,
) -> Result<T> {
    let is_stdin = path == Path::new("-");
    let load = || {
        let source: Box<dyn Read> =
            if is_stdin { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= limit, "it is larger than the limit of {} MiB", limit >> 20);
        Ok(parse(&bytes)?)
    };
    load().with_context(|| if is_stdin { "standard input".into() } else { path.display().to_string() })
}

/// With no file, every key has its default.
pub fn config(path: Option<&Path>) -> Result<Config> {
    path.map_or_else(|| Ok(Config::default()), |path| read(path, config::MAX_SIZE, Config::parse))
}

/// With no file, the config is that of a default `helm install`.
pub fn config_or_charts(path: Option<&Path>) -> Result<Config> {
    if path.is_some() { config(path) } else { Ok(Config::parse(b"namePolicy: strict")?) }
}
