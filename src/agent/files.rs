//! The certificate volume. As in a Secret volume, every name is a link through `..data` into one
//! generation, so a single rename replaces key and certificate together.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink},
    path::Path,
};

use super::credentials::{Credentials, CredentialsDefect};
use crate::{
    files::{Files, FilesError, Layout},
    pki::{Cert, PrivateKey},
};

const CURRENT: &str = "..data";
const GENERATION: &str = "..gen-";
/// Tells the renewer, and the agent after a restart, what the certificate was fetched for.
const REQUEST: &str = ".request";

/// Reads the three PEM files, whether or not the files of other formats exist.
pub fn load(dir: &Path, layout: &Layout) -> Result<Credentials, CredentialsDefect> {
    let key = || PrivateKey::from_pem(&fs::read(dir.join(&layout.key_file)).ok()?).ok();
    let parts = || Some((key()?, certs(dir, &layout.cert_file)?, certs(dir, &layout.roots_file)?));
    let (key, chain, roots) = parts().ok_or(CredentialsDefect::Incomplete)?;
    Credentials::new(key, chain, roots, fs::read_to_string(dir.join(REQUEST)).ok())
}

pub fn load_complete(dir: &Path, layout: &Layout) -> Result<Credentials, CredentialsDefect> {
    let mut names = layout.key_file_names().chain(layout.trust_file_names());
    if names.all(|name| dir.join(name).exists()) {
        load(dir, layout)
    } else {
        Err(CredentialsDefect::Incomplete)
    }
}

/// Reads the roots of a pod that has no key. Returns `None` if a file is missing.
pub fn load_roots(dir: &Path, layout: &Layout) -> Option<Vec<Cert>> {
    certs(dir, &layout.roots_file).filter(|_| layout.trust_file_names().all(|name| dir.join(name).exists()))
}

fn certs(dir: &Path, name: &str) -> Option<Vec<Cert>> {
    Cert::all_from_pem(&fs::read(dir.join(name)).ok()?).ok()
}

pub fn render<'a>(current: &Credentials, layout: &'a Layout) -> Result<Files<'a>, FilesError> {
    let mut files = layout.key_files(&current.key, &current.chain)?;
    files.extend(layout.trust_files(&current.roots)?);
    files.extend(current.request.clone().map(|request| (REQUEST, request.into())));
    Ok(files)
}

pub fn swap_in(dir: &Path, files: &[(&str, Vec<u8>)], mode: u32) -> io::Result<()> {
    // The previous generation stays until the next swap, for a reader that is halfway through it.
    let previous = fs::read_link(dir.join(CURRENT)).ok();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        if name.to_string_lossy().starts_with(GENERATION) && previous.as_deref() != Some(Path::new(&name)) {
            fs::remove_dir_all(dir.join(name))?;
        }
    }

    let generation = format!("{GENERATION}{:016x}", fastrand::u64(..));
    let folder = dir.join(&generation);
    fs::create_dir(&folder)?;
    // Modes are set explicitly, to override the umask. The inherited setgid bit gives the files the pod's `fsGroup`.
    let setgid = fs::metadata(&folder)?.permissions().mode() & 0o2000;
    fs::set_permissions(&folder, Permissions::from_mode(setgid | 0o755))?;
    for (name, contents) in files {
        let mut file =
            fs::File::options().write(true).create_new(true).mode(0o600).open(folder.join(name))?;
        file.write_all(contents)?;
        file.set_permissions(Permissions::from_mode(mode))?;
    }

    // New links dangle until the swap, so the first files also appear at once. Plain files, such
    // as autocert's bootstrapper writes, are replaced after it, so that they never go missing.
    let (missing, present): (Vec<_>, Vec<_>) =
        files.iter().map(|(name, _)| *name).partition(|name| !dir.join(name).exists());
    let link_through = |name: &str| link(dir, name, &format!("{CURRENT}/{name}"));
    missing.into_iter().try_for_each(link_through)?;
    link(dir, CURRENT, &generation)?;
    present.into_iter().filter(|name| !dir.join(name).is_symlink()).try_for_each(link_through)
}

fn link(dir: &Path, name: &str, target: &str) -> io::Result<()> {
    let temporary = dir.join(format!("{GENERATION}link"));
    symlink(target, &temporary)?;
    fs::rename(temporary, dir.join(name))
}
