/** What outlasts a reload, in IndexedDB. Each value is written whole or not at all. */

const opening = indexedDB.open("onnxtrain-demo");
opening.onupgradeneeded = () => opening.result.createObjectStore("kept");
const database = new Promise<IDBDatabase>((resolve, reject) => {
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact<Value>(
  mode: IDBTransactionMode,
  use: (store: IDBObjectStore) => IDBRequest,
) {
  const transaction = (await database).transaction("kept", mode);
  const request = use(transaction.objectStore("kept"));
  return new Promise<Value>((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () =>
      reject(new Error(`The browser cannot store it: ${transaction.error}`));
  });
}

export const get = <Value>(key: string) =>
  transact<Value | undefined>("readonly", (store) => store.get(key));
export const put = (key: string, value: unknown) =>
  transact("readwrite", (store) => store.put(value, key));
