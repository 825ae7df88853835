//! A temporary file that holds bytes which do not fit in memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::descriptors::{self, Descriptor};

/// A FIFO queue of byte chunks in a temporary file. The file has no name, so even a crash does not
/// leave it behind. Every method that touches the file blocks.
pub struct Spill {
    /// This is `None` only while the spill is closed or dropped.
    file: Option<(File, Descriptor)>,
    chunks: VecDeque<Chunk>,
    end: u64,
}

struct Chunk {
    offset: u64,
    size: usize,
    /// The file is never synced, so only this checksum can reveal a lost write.
    checksum: u32,
}

impl Spill {
    /// Creates an empty spill file in `directory`.
    pub fn new_in(directory: &Path) -> io::Result<Self> {
        let descriptor = descriptors::for_file().map_err(io::Error::other)?;
        let file = Some((tempfile::tempfile_in(directory)?, descriptor));
        Ok(Self { file, chunks: VecDeque::new(), end: 0 })
    }

    /// Appends a chunk. A failure leaves the queue unchanged.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file().write_all_at(bytes, self.end)?;
        let (offset, size, checksum) = (self.end, bytes.len(), crc32fast::hash(bytes));
        self.chunks.push_back(Chunk { offset, size, checksum });
        self.end += size as u64;
        Ok(())
    }

    /// Returns the size of the first chunk, if there is one.
    pub fn next_size(&self) -> Option<usize> {
        self.chunks.front().map(|chunk| chunk.size)
    }

    /// Moves as many chunks from the front as fit into `room`. A chunk that cannot be read stays at
    /// the front, so it is never skipped.
    pub fn pop_into(&mut self, mut room: &mut [u8]) -> io::Result<()> {
        while let Some(chunk) = self.chunks.front().filter(|chunk| chunk.size <= room.len()) {
            let bytes;
            (bytes, room) = room.split_at_mut(chunk.size);
            self.file().read_exact_at(bytes, chunk.offset)?;
            if crc32fast::hash(bytes) != chunk.checksum {
                return Err(io::Error::other("the disk did not give back what was written"));
            }
            self.chunks.pop_front();
        }
        Ok(())
    }

    /// Frees the file's disk space before it returns, which a plain drop leaves to another thread.
    pub fn close(mut self) {
        self.file = None;
    }

    fn file(&self) -> &File {
        &self.file.as_ref().expect("a spill has its file until it is dropped").0
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        // Closing a large file is slow, because the file system frees its blocks.
        self.file.take().into_iter().for_each(super::tasks::drop_in_background);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn chunks_come_back_in_order_unless_the_disk_has_changed_them() {
        let mut spill = Spill::new_in(&std::env::temp_dir()).unwrap();
        for chunk in ["ab", "cde", "fg"] {
            spill.push(chunk.as_bytes()).unwrap();
        }
        let mut room = *b"......";
        spill.pop_into(&mut room).unwrap();
        assert_eq!((&room, spill.next_size()), (b"abcde.", Some(2)));

        spill.file().write_all_at(b"G", 6).unwrap();
        assert!(spill.pop_into(&mut room).unwrap_err().to_string().contains("did not give back"));
        assert_eq!(spill.next_size(), Some(2));
    }
}
