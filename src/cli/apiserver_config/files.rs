//! `--output-dir`: plain files, for an API server that runs from disk.

use std::{
    fs,
    io::Write,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result};

use crate::{
    apiserver_config::{Folders, Plugins},
    cli::print,
};

pub fn write(plugins: &Plugins, dir: &Path) -> Result<()> {
    let dir = std::path::absolute(dir)?;
    let folders = Folders::under(dir.to_str().context("--output-dir is not UTF-8")?.trim_end_matches('/'));
    let generated = plugins.generate(&folders)?;
    for (folder, files, mode) in
        [(&folders.kubeconfigs, &generated.kubeconfigs, 0o600), (&folders.configs, &generated.configs, 0o644)]
    {
        fs::create_dir_all(folder).with_context(|| folder.clone())?;
        for (name, contents) in files {
            let path = Path::new(folder).join(name);
            write_if_changed(&path, contents, mode).with_context(|| path.display().to_string())?;
        }
    }
    Ok(generated.flags().try_for_each(|flag| print(flag + "\n"))?)
}

fn write_if_changed(path: &Path, contents: &str, mode: u32) -> std::io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|existing| existing == contents) {
        return Ok(());
    }
    // An API server that starts meanwhile must not see half a file.
    let temporary = path.with_extension("new");
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    file.set_permissions(fs::Permissions::from_mode(mode))?;
    file.write_all(contents.as_bytes())?;
    fs::rename(temporary, path)
}
