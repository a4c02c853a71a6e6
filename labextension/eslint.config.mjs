import hooks from 'eslint-plugin-react-hooks';
import typescript from 'typescript-eslint';

export default [
  { ignores: ['lib', '*.mjs'] },
  ...typescript.configs.recommendedTypeChecked,
  hooks.configs['recommended-latest'],
  {
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: {
      'react-hooks/exhaustive-deps': 'error',
      'no-restricted-syntax': [
        'error',
        {
          selector:
            ':matches(Identifier, JSXIdentifier)[name=/^(dangerouslySetInner|insertAdjacent|inner|outer)HTML$/]',
          message: 'What users name or print must stay text.',
        },
      ],
    },
  },
];
