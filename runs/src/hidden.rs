//! The paths that no sandbox may see: keys, configuration, backing sources and working copies.

use std::path::PathBuf;

use section::Result;
use section::api::ListBackingDirs;
use section::base::path::RESERVED;
use section::client::Client;
use section::config::{Config, Provider};

use crate::git::private::storage_of;
use crate::runner::Runner;

/// Without a client, only the backing sources that the configuration names are found.
pub(crate) fn hidden_paths(runner: &Runner<'_>, config: &Config, client: Option<&Client>) -> Result<Vec<PathBuf>> {
    let (home, mounts) = (runner.home.dir(), runner.home.mounts()?);
    let mut paths = vec![home.to_owned(), home.join("config.toml"), config.path.clone()];
    paths.extend(runner.config_file.clone());
    paths.extend(mounts.iter().filter_map(|copy| copy.config.clone()));
    for profile in config.profiles.values() {
        if let Provider::Directory(root) = &profile.provider {
            paths.push(root.clone());
        }
    }
    if let Some(client) = client {
        for source in client.call(ListBackingDirs)? {
            if source.taken_over {
                // A repository around a project has all of its files too.
                paths.extend(source.root.ancestors().flat_map(|dir| storage_of(dir.join(".git"))));
            }
            paths.push(source.root);
        }
    }
    let mut paths: Vec<PathBuf> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    for copy in mounts {
        let has_files = copy.attached || copy.local_root.join(RESERVED).is_dir();
        if has_files && copy.local_root.is_absolute() {
            paths.push(copy.local_root);
        }
    }
    paths.extend(section_mountd::mounted()?.into_iter().map(|(point, _)| point));
    Ok(paths)
}
