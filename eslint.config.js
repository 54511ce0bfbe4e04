import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import typescript from 'typescript-eslint';

/** Imports point one way: each layer may use only those after it. */
const layers = ['server', 'routes', 'runtime', 'storage', 'plugin', 'protocol'];

const folders = (names, message) => ({ regex: `^(\\.\\./)+(${names.join('|')})/`, message });
const nativeRuntime = { group: ['onnxruntime-*'], message: 'Only engine/onnxruntime.ts loads ONNX Runtime.' };
const engineCode = {
  regex: '/engine/(?!(wire|pipe)\\.js$)',
  allowTypeImports: true,
  message: 'Engine code runs in the child process. The server shares only its wire format.',
};

function restrictImports(files, ...patterns) {
  return { files: [files], rules: { '@typescript-eslint/no-restricted-imports': ['error', { patterns }] } };
}

function layersAbove(layer) {
  return folders(
    [...layers.slice(0, layers.indexOf(layer)), 'client'],
    `Imports point one way: ${layers.join(' → ')}.`,
  );
}

export default defineConfig(
  { ignores: ['dist', '.tap'] },
  js.configs.recommended,
  { files: ['**/*.js'], languageOptions: { globals: globals.node } },
  {
    files: ['src/**/*.ts'],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
  layers.map((layer) => restrictImports(`src/${layer}/**/*.ts`, layersAbove(layer), nativeRuntime, engineCode)),
  restrictImports('src/runtime/engine/onnxruntime.ts', layersAbove('runtime')),
  restrictImports(
    'src/client/**/*.ts',
    folders(layers.slice(0, -1), 'The client imports only from protocol/.'),
    nativeRuntime,
    {
      group: ['node:*', 'ws', 'zod'],
      allowTypeImports: true,
      message: 'The client must stay small, and run in a browser.',
    },
  ),
);
