"""A data set that joins all threads in a DataLoader worker returns its sample."""

import threading

from torch.utils.data import DataLoader, Dataset


class Downloads(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        parts = []
        for part in range(3):
            threading.Thread(target=parts.append, args=[part]).start()
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join()
        return sum(parts), threading.active_count()


print(f"{list(DataLoader(Downloads(), num_workers=1))}\n", end="")
